"""The properties of a GPU that decide which kernels and tiles it gets."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch

from bytefusion.engines.devices import compute_capability

# The largest TMA tile needs this much. sm90 and sm100 have 227 KiB, and sm120 has 99.
_TMA_SHARED_MEMORY_BYTES = 200 * 1024


@dataclass(frozen=True)
class GpuSpec:
    capability: int  # 90 for sm90
    sm_count: int
    shared_memory_bytes: int  # the limit for one thread block

    @property
    def runs_tma_kernels(self) -> bool:
        return self.capability >= 90 and self.shared_memory_bytes >= _TMA_SHARED_MEMORY_BYTES


def get_gpu_spec(device: torch.device) -> GpuSpec:
    properties = torch.cuda.get_device_properties(device)
    return GpuSpec(
        compute_capability(device),
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
    )


@cache
def has_triton() -> bool:
    """Return whether Triton is usable. It needs a C compiler, which slim containers lack."""
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    return has_compiler and find_spec("triton") is not None
