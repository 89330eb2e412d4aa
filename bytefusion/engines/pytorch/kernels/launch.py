"""Launches Triton kernels, and compiles all kernels of a network in parallel."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import triton

_compile_only: ContextVar[bool] = ContextVar("compile_only", default=False)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    # Triton 3.9 warns unless the fusion of multiplications and additions is requested explicitly.
    kernel.run(*arguments, grid=grid, warmup=_compile_only.get(), enable_fp_fusion=True, **options)


def compile_kernels(run: Callable[[], object]) -> None:
    """Compile the kernels that `run` launches, without launching them.

    `run` computes on uninitialized memory, so its results are meaningless.
    """
    token = _compile_only.set(True)
    try:
        with ThreadPoolExecutor(os.cpu_count()) as executor, triton.AsyncCompileMode(executor):
            run()
    finally:
        _compile_only.reset(token)


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
