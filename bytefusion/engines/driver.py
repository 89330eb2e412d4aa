"""The installed NVIDIA driver, which NVML reports even if CUDA cannot start."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from importlib import import_module

# The first driver branch for each major version of CUDA.
MIN_DRIVER_VERSIONS = {12: 525, 13: 580}


@dataclass(frozen=True)
class Driver:
    version: str
    cuda_major: int  # the newest major version of CUDA that it runs


@cache
def query_driver() -> Driver | None:
    """Return the installed driver, or None if NVML or its bindings are absent."""
    try:
        pynvml = import_module("pynvml")
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        try:
            cuda_version = pynvml.nvmlSystemGetCudaDriverVersion_v2()  # 12040 is CUDA 12.4
            return Driver(pynvml.nvmlSystemGetDriverVersion(), cuda_version // 1000)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def describe_outdated_driver(library_name: str, cuda_major: int) -> str | None:
    """Return the cause and the fix if the driver cannot run a library built for `cuda_major`."""
    driver = query_driver()
    if driver is None or driver.cuda_major >= cuda_major:
        return None
    if cuda_major in MIN_DRIVER_VERSIONS:
        requirement = f"needs driver {MIN_DRIVER_VERSIONS[cuda_major]} or later"
    else:
        requirement = "needs a newer driver"
    return (
        f"the NVIDIA driver is {driver.version}, and {library_name} is built for CUDA "
        f"{cuda_major}, which {requirement}. Update the driver"
    )
