"""The parameters of linears, convolutions and norms. Channels are on the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class InputQuantizer(NamedTuple):
    """An 8-bit layer reads `round(pad(x) * factor + offset)`, with zeros as the padding."""

    factor: Tensor  # (channels,), FP32
    offset: Tensor  # (channels,), FP32
    dtype: torch.dtype
    padding: int


class GroupNorm(NamedTuple):
    weight: Tensor  # (channels,), FP32
    bias: Tensor
    eps: float
    group_count: int


class LayerNorm(NamedTuple):
    """With an 8-bit `output_dtype`, `weight` and `bias` include the consumer's quantizer."""

    weight: Tensor  # (channels,), FP32
    bias: Tensor
    eps: float
    output_dtype: torch.dtype


@dataclass(frozen=True)
class Layer:
    """A linear or a convolution, or several that read the same tensor, concatenated.

    `weight` is (outputs, channels) for a linear. For a convolution it is (outputs, channels, rows,
    columns) in float and (outputs, rows, columns, channels) in 8 bits.
    """

    names: Sequence[str]
    weight: Tensor
    bias: Tensor | None
    output_dtype: torch.dtype
    stride: int = 1
    padding: int = 0
    scale: Tensor | None = None  # (outputs,), FP32; uniform in FP8 and None in float
    quantizer: InputQuantizer | None = None  # None in float

    @property
    def is_linear(self) -> bool:
        return self.weight.ndim == 2


@cache
def get_unit_scale(device: torch.device) -> Tensor:
    """Return the scalar 1, which `torch._scaled_mm` requires as a tensor.

    All layers share it, so a warm-up call creates it. A tensor created during a graph's capture
    would hold its value only while that graph runs.
    """
    return torch.ones((), dtype=torch.float32, device=device)


def get_output_dtype(quantizer: InputQuantizer | None, float_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a layer with `quantizer` takes its input."""
    return float_dtype if quantizer is None else quantizer.dtype
