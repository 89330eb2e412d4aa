"""What this machine's processors can do."""

from __future__ import annotations

import os
import re

import torch

from bytefusion.engines import driver
from bytefusion.engines.protocol import Unavailable
from bytefusion.errors import BytefusionError
from bytefusion.precision import Precision

CPU = torch.device("cpu")


def parse_device(text: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text := str(text).lower()):
        raise BytefusionError(f"--device {text!r} is not cpu, cuda or cuda:N.")
    return torch.device("cuda:0" if text == "cuda" else text)


def best_device() -> torch.device:
    return torch.device("cuda:0") if torch.cuda.is_available() else CPU


def describe_driver_problem() -> str | None:
    """Return the cause and the fix if the NVIDIA driver is too old for PyTorch's CUDA."""
    if torch.version.cuda is None or torch.cuda.is_available():
        return None
    return driver.describe_outdated_driver("PyTorch", int(torch.version.cuda.partition(".")[0]))


def require_device(device: torch.device) -> None:
    if device.type == "cpu":
        return
    if problem := describe_driver_problem():
        raise Unavailable(problem)
    if not torch.cuda.is_available():
        cause = "no NVIDIA GPU was found" if torch.version.cuda else "this PyTorch has no CUDA"
        raise Unavailable(
            f"{cause}. It needs an NVIDIA GPU, its driver and a CUDA build of PyTorch"
        )
    if device.index >= (count := torch.cuda.device_count()):
        raise Unavailable(f"there is no {device}. Use --device cuda:0 to cuda:{count - 1}")


def refuse_target(target: str | None) -> None:
    if target is not None:
        raise Unavailable(
            "it cannot build for another GPU. Use --backend tensorrt-rtx with --target"
        )


def compute_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def gpu_precisions(capability: int) -> frozenset[Precision]:
    since = {Precision.BF16: 80, Precision.FP8: 89}
    return frozenset(precision for precision in Precision if capability >= since.get(precision, 0))


def cpu_threads() -> int:
    """0 leaves it to the library. Only PyTorch reads OMP_NUM_THREADS by itself."""
    return torch.get_num_threads() if os.environ.get("OMP_NUM_THREADS") else 0


def cpu_features() -> list[str]:
    return sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)


def cpu_floats() -> frozenset[Precision]:
    native = {"avx512_bf16", "amx_bf16"} & set(cpu_features())
    return frozenset({Precision.FP32, Precision.BF16} if native else {Precision.FP32})


def cpu_lacks_vnni() -> bool:
    """True on an x86 processor with no instruction for 8-bit dot products."""
    features = set(cpu_features())
    return "sse2" in features and not features & {"avx_vnni", "avx512_vnni"}
