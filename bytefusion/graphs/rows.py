"""The UNet's transformers in the form that TensorRT compiles with the fewest copies.

Tokens are the rows of one matrix, ordered by pixel and then by image. That is the order which its
fused attention reads. Q, K and V are (batch, heads, tokens, head size), the pattern that TensorRT
documents, or (batch * heads, tokens, head size) with `Lowering.merged_heads`, which TensorRT-RTX
fuses without copies.
"""

from __future__ import annotations

from typing import Any

import torch

from bytefusion.graphs.folding import PROMPT_AMAX, Folded, fold
from bytefusion.graphs.layers import Layers
from bytefusion.graphs.operands import Projection


class Rows:
    """For the tokens of one feature map. The prompt is (tokens, batch, width)."""

    def __init__(self, layers: Layers, block: Any, like: str, context: str) -> None:
        self._layers, self._block = layers, block
        self._batch = layers.op(block, "Shape", like, end=1)
        self._size = layers.op(block, "Shape", like, start=2)
        # Spelled out: where shapes are dynamic, TensorRT loses track of a -1 and stops fusing.
        self._pixels = layers.op(block, "Mul", *layers.halves(block, self._size, axis=0))
        self._rows = layers.op(block, "Mul", self._pixels, self._batch)
        crosses = [inner.attn2 for inner in block.transformer_blocks]
        self._crosses = {cross: _Attention(layers, cross, of_rows="q") for cross in crosses}
        self._prompts = self._keys_and_values(context)

    def from_map(self, x: str, width: int) -> str:
        return self._reshaped(self._block, self._swapped(x), self._rows, width)

    def to_map(self, x: str) -> str:
        return self._swapped(self._reshaped(self._block, x, self._size, self._batch, -1))

    def attention(self, block: Any, x: str, cross: bool = False) -> str:
        layers, integers = self._layers, self._layers.graph.integers
        attention = self._crosses.pop(block) if cross else _Attention(layers, block, of_rows="qkv")
        size = block.inner_dim // block.heads
        if layers.lowering.merged_heads:
            head_axes = [layers.op(block, "Mul", self._batch, integers(block.heads))]
        else:
            head_axes = [self._batch, integers(block.heads)]
        sources = [(y, self._pixels) for y in attention.of_rows(x)]
        sources += [(self._prompts[block, name], integers(0)) for name in "kv" if cross]
        qkv = (self._reshaped(block, y, tokens, *head_axes, size) for y, tokens in sources)
        # The inputs are (tokens, *head_axes, head size). The head axes move to the front.
        *leading_axes, size_axis = range(1, len(head_axes) + 2)
        query_order = [*leading_axes, 0, size_axis]
        key_order = [*leading_axes, size_axis, 0]
        output_order = [query_order.index(axis) for axis in range(len(query_order))]
        q, k, v = (
            layers.op(block, "Transpose", y, perm=order)
            for y, order in zip(qkv, (query_order, key_order, query_order), strict=True)
        )
        y = layers.op(block, "Transpose", layers.mix(block, q, k, v), perm=output_order)
        return attention.project("o", self._reshaped(block, y, self._rows, block.inner_dim))

    def _swapped(self, x: str) -> str:
        return self._layers.op(self._block, "Transpose", x, perm=[2, 3, 0, 1])

    def _reshaped(self, module: Any, x: str, *sizes: str | int) -> str:
        layers = self._layers
        parts = (layers.graph.integers(size) if isinstance(size, int) else size for size in sizes)
        return layers.op(module, "Reshape", x, layers.op(module, "Concat", *parts, axis=0))

    def _keys_and_values(self, context: str) -> dict[tuple[Any, str], str]:
        """Those for 8-bit attention are quantized together, which takes one kernel."""
        layers, block = self._layers, self._block
        parts = {
            (cross, name): attention.take(name)
            for cross, attention in self._crosses.items()
            for name in "kv"
        }
        quantized = {key: part for key, part in parts.items() if part[1].scales}
        values = {
            key: layers.projection(module, context, projection)
            for key, (module, projection) in parts.items()
            if key not in quantized
        }
        if quantized:  # TensorRT merges float products itself, but not FP8 ones
            together = layers.side_by_side(dict(quantized.values()), context)
            values |= zip(quantized, together, strict=True)
        if narrow := [key for key in values if layers.paths[key[0]] in layers.attentions]:
            stack = layers.op(block, "Concat", *map(values.__getitem__, narrow), axis=0)
            stack = layers.quantizer.activation(f"{layers.paths[block]}.kv", stack, PROMPT_AMAX)
            values |= zip(narrow, layers.split(block, stack, len(narrow)), strict=True)
        return values


class _Attention:
    """The four projections of one attention. `of_rows` names those that read the image's tokens."""

    def __init__(self, layers: Layers, block: Any, of_rows: str) -> None:
        self._layers, self._block, self._of_rows = layers, block, of_rows
        self._modules = {"q": block.to_q, "k": block.to_k, "v": block.to_v, "o": block.to_out[0]}
        scale = (block.inner_dim // block.heads) ** -0.5
        floats = {name: layers.floats(module) for name, module in self._modules.items()}
        floats["k"] = floats["k"].scaled(torch.tensor([scale]))
        plain = {n: Projection(floats[n], layers.scales(m)) for n, m in self._modules.items()}
        self._folded = Folded(plain)
        if any(projection.scales for projection in plain.values()):
            seen = layers.attentions.get(layers.paths[block])
            qkv_amax = seen.qkv_amax * torch.tensor([1, scale, 1]) if seen else None
            self._folded = fold(plain, layers.quantizer, of_rows, qkv_amax)

    def take(self, name: str) -> tuple[Any, Projection]:
        """Once for each, as its weights are then let go."""
        return self._modules[name], self._folded.projections.pop(name)

    def project(self, name: str, x: str) -> str:
        module, projection = self.take(name)
        return self._layers.projection(module, x, projection)

    def of_rows(self, x: str) -> list[str]:
        layers, block, names = self._layers, self._block, self._of_rows
        if self._folded.amax is None:
            return [self.project(name, x) for name in names]
        # Unless 8-bit values come from a stack, TensorRT copies them to put the heads first.
        if all(self._folded.projections[name].scales for name in names):
            stack = layers.stacked(dict(map(self.take, names)), x)
        else:
            first = layers.graph.integers(0)
            each = (layers.op(block, "Unsqueeze", self.project(name, x), first) for name in names)
            stack = layers.op(block, "Concat", *each, axis=0)
        scope = f"{layers.paths[block]}.{names}"
        stack = layers.quantizer.activation(scope, stack, self._folded.amax)
        return layers.split(block, stack, len(names))
