"""Compiles Triton launches for a GPU that is absent, and reports what each kernel needs."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


@dataclass(frozen=True)
class Launch:
    kernel: triton.compiler.CompiledKernel
    grid: tuple[int, ...]


@dataclass(frozen=True)
class Resources:
    register_count: int
    spill_bytes: int
    shared_memory_bytes: int


class OfflineDriver:
    def __init__(self, capability):
        self._capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return f"sm{self._capability}"  # Triton keeps the kernels of each device apart

    def get_current_stream(self, _device=None):
        return 0


@contextmanager
def compile_launches(gpu):
    """Yield a list that gets a `Launch` for each launch. Nothing runs."""
    launches = []
    run = JITFunction.run

    def compile_kernel(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        launches.append(Launch(kernel, options["grid"]))

    with (
        patch.object(triton.runtime.driver, "_active", OfflineDriver(gpu.capability)),
        patch.object(JITFunction, "run", compile_kernel),
    ):
        yield launches


def get_resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return Resources(int(registers), int(stack), kernel.metadata.shared)
