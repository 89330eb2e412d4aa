"""Stable Diffusion XL in INT8 and FP8, with per-module latencies."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from bytefusion.errors import BytefusionError

if TYPE_CHECKING:
    from bytefusion.pipelines.pipeline import Pipeline, Result
    from bytefusion.workflows.accelerate import accelerate, last_latency
    from bytefusion.workflows.batch import batch
    from bytefusion.workflows.bench.field import bench
    from bytefusion.workflows.compare import compare
    from bytefusion.workflows.inspect import inspect
    from bytefusion.workflows.profile import profile
    from bytefusion.workflows.serve import serve
    from bytefusion.workflows.tune import tune

__all__ = [
    "BytefusionError",
    "Pipeline",
    "Result",
    "accelerate",
    "batch",
    "bench",
    "compare",
    "inspect",
    "last_latency",
    "profile",
    "serve",
    "tune",
]
__version__ = "0.1.0"
_HOMES = {
    "Pipeline": "pipelines.pipeline",
    "Result": "pipelines.pipeline",
    "accelerate": "workflows.accelerate",
    "batch": "workflows.batch",
    "bench": "workflows.bench.field",
    "compare": "workflows.compare",
    "inspect": "workflows.inspect",
    "last_latency": "workflows.accelerate",
    "profile": "workflows.profile",
    "serve": "workflows.serve",
    "tune": "workflows.tune",
}


def __getattr__(name: str) -> object:
    # Importing PyTorch takes seconds, which `--help` should not pay.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
