"""The weights of a linear or a convolution, and exact rewrites of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bytefusion.calibration.scales import LayerScales


@dataclass(frozen=True)
class Operands:
    weight: Tensor  # outputs first
    bias: Tensor | None
    scale: Tensor | None = None  # of an 8-bit weight: one, or one for each output

    def halves(self) -> list[Operands]:
        """Two layers, each with half of the outputs."""
        middle = len(self.weight) // 2
        per_output = {name: x for name, x in vars(self).items() if x is not None and x.ndim}
        return [
            replace(self, **{name: x[half] for name, x in per_output.items()})
            for half in (slice(middle), slice(middle, None))
        ]

    @staticmethod
    def joined(layers: Sequence[Operands]) -> Operands:
        """One 8-bit linear with the outputs of all of these."""
        weight = torch.cat([layer.weight for layer in layers])
        biases, scales = [], []
        for layer in layers:
            assert layer.scale is not None
            biases.append(torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias)
            scales.append(layer.scale.expand(len(layer.weight)))
        return Operands(weight, torch.cat(biases), torch.cat(scales))

    def scaled(self, factors: Tensor, offsets: Tensor | None = None) -> Operands:
        """A float linear whose outputs are this one's times `factors`, plus `offsets`."""
        bias = offsets
        if self.bias is not None:
            bias = self.bias * factors + (0 if offsets is None else offsets)
        return Operands(self.weight.float() * factors[:, None], bias)

    def before_doubling(self) -> Operands:
        """A 3x3 kernel that reads a map doubled by repetition, as 2x2 kernels on the map itself.

        Of any three rows of the doubled map, either the first two are equal or the last two are.
        So there are four kernels, one for each pixel of a 2x2 block, in DepthToSpace's order.
        """
        rows = [[[1.0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]]
        merges = torch.tensor(rows, device=self.weight.device)
        weight = torch.einsum("ayi,bxj,ocij->abocyx", merges, merges, self.weight.float())
        return Operands(weight.flatten(0, 2), None if self.bias is None else self.bias.repeat(4))


@dataclass(frozen=True)
class Projection:
    """A linear as the graph computes it."""

    operands: Operands
    scales: LayerScales | None  # of the quantizer before it
