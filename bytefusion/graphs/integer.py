"""INT8 layers as ONNX's integer product, for runtimes that would compute Q/DQ in float."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from bytefusion.graphs.operands import Operands
from bytefusion.graphs.writer import GraphWriter

_END = 2**62


def linear(graph: GraphWriter, scope: str, x: str, step: float, operands: Operands) -> str:
    """`x` is unsigned, in units of `step`. The result is FP32."""
    assert operands.scale is not None
    weight = graph.tensor(f"{scope}.weight", operands.weight.movedim(1, -1).flatten(1).T)
    y = graph.op(scope, "MatMulInteger", x, weight)
    scale = graph.tensor(f"{scope}.weight_scale", step * operands.scale.float())
    y = graph.op(scope, "Mul", graph.cast(scope, y, torch.float32), scale)
    if operands.bias is None:
        return y
    return graph.op(scope, "Add", y, graph.tensor(f"{scope}.bias", operands.bias.float()))


def conv(
    graph: GraphWriter, scope: str, x: str, step: float, operands: Operands, strides: Sequence[int]
) -> str:
    """A linear over each pixel's window, as ConvInteger is barely faster than float.

    `x` is already padded.
    """
    size = operands.weight.shape[-1]
    x = graph.op(scope, "Transpose", x, perm=[0, 2, 3, 1])
    taps = []
    for starts in itertools.product(range(size), repeat=2):
        ends = [start + 1 - size or _END for start in starts]
        bounds = (graph.integers(*part) for part in (starts, ends, (1, 2), strides))
        taps.append(graph.op(scope, "Slice", x, *bounds))
    y = linear(graph, scope, graph.op(scope, "Concat", *taps, axis=3), step, operands)
    return graph.op(scope, "Transpose", y, perm=[0, 3, 1, 2])
