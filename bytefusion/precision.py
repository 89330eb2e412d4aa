"""Number formats, and the levels of the 8-bit ones."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

LEVELS = (1, 2, 2.5, 3, 4)


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"

    @property
    def quantized(self) -> bool:
        return self in (Precision.INT8, Precision.FP8)

    @property
    def dtype(self) -> torch.dtype:
        import torch

        return {
            Precision.FP32: torch.float32,
            Precision.FP16: torch.float16,
            Precision.BF16: torch.bfloat16,
            Precision.INT8: torch.int8,
            Precision.FP8: torch.float8_e4m3fn,
        }[self]
