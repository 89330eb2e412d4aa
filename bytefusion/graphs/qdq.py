"""Quantized activations as ONNX Q/DQ nodes."""

from __future__ import annotations

import torch

from bytefusion.calibration.scales import LayerScales
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.quantize import MIDDLE, Quantizer
from bytefusion.graphs.writer import GraphWriter
from bytefusion.precision import Precision


class GraphQuantizer(Quantizer):
    def __init__(self, graph: GraphWriter, precision: Precision, lowering: Lowering) -> None:
        super().__init__(precision, lowering)
        self._graph = graph

    def activation(self, scope: str, value: str, amax: float) -> str:
        scale = self._graph.tensor(f"{scope}.input_scale", self.step(amax))
        zero = self._graph.tensor(f"{scope}.zero", torch.zeros((), dtype=self.precision.dtype))
        quantized = self._graph.op(scope, "QuantizeLinear", value, scale, zero)
        return self._graph.op(scope, "DequantizeLinear", quantized, scale, zero)

    def layer_input(self, scope: str, value: str, scales: LayerScales, trailing_axes: int) -> str:
        """Smoothed, centred and quantized. It stays in 8 bits only for integer operators."""
        graph = self._graph
        steps = zip(("Mul", "Add"), ("smoothing", "offset"), self.affine(scales), strict=True)
        for operator, part, constant in steps:
            if constant is not None:
                shaped = constant.view(-1, *[1] * trailing_axes)
                value = graph.op(scope, operator, value, graph.tensor(f"{scope}.{part}", shaped))
        if not self._lowering.unsigned_int8:
            return self.activation(scope, value, scales.amax)
        scale = graph.tensor(f"{scope}.input_scale", self.step(scales.amax))
        middle, zero = (
            graph.tensor(f"{scope}.zero", torch.tensor(n, dtype=torch.uint8)) for n in (MIDDLE, 0)
        )
        value = graph.op(scope, "QuantizeLinear", value, scale, middle)
        if self._lowering.integer_operators:
            return value
        return graph.op(scope, "DequantizeLinear", value, scale, zero)
