"""The ONNX form of single layers, each in the precision that the recipe gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bytefusion.calibration.recipe import Recipe
from bytefusion.calibration.scales import LayerScales
from bytefusion.errors import BytefusionError
from bytefusion.graphs import integer
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.operands import Operands, Projection
from bytefusion.graphs.qdq import GraphQuantizer
from bytefusion.graphs.writer import GraphWriter
from bytefusion.models.weights import Weights


class Layers:
    """Each method takes a weightless module and its input's name, and returns its output's."""

    def __init__(
        self,
        graph: GraphWriter,
        root: nn.Module,
        weights: Weights,
        lowering: Lowering,
        recipe: Recipe | None,
    ) -> None:
        self.graph, self.dtype = graph, lowering.floats.dtype
        self.lowering, self._weights = lowering, weights
        self.results: dict[str, str] = {}  # of each linear, by its path
        self.if_even: dict[str, str] = {}  # cheaper values, equal where upsamplers double exactly
        self.paths = {module: path or "model" for path, module in root.named_modules()}
        self._maps: dict[str, str] = {}
        self._inputs: dict[tuple[str, LayerScales], str] = {}
        self._scales = recipe.layers if recipe else {}
        self.attentions = recipe.attentions if recipe else {}
        if recipe:
            self.quantizer = GraphQuantizer(graph, recipe.precision, lowering)

    def op(self, module: nn.Module, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.graph.op(self.paths[module], operator, *inputs, **attributes)

    def halves(self, module: nn.Module, x: str, axis: int) -> list[str]:
        return self.split(module, x, 2, axis)

    def split(self, module: nn.Module, x: str, count: int, axis: int = 0) -> list[str]:
        return self.graph.ops(self.paths[module], "Split", [x], count, axis=axis, num_outputs=count)

    def reshape(self, module: nn.Module, x: str, *shape: int) -> str:
        """A 0 keeps that axis, and -1 takes what is left."""
        return self.op(module, "Reshape", x, self.graph.integers(*shape))

    def constant(self, module: nn.Module, value: Tensor | float) -> str:
        name = f"{self.paths[module]}.constant"
        return self.graph.tensor(name, torch.as_tensor(value, dtype=self.dtype))

    def parameter(self, module: nn.Module, leaf: str, trailing_axes: int = 0) -> str:
        name = f"{self.paths[module]}.{leaf}"
        value = self._read(name)
        if trailing_axes:
            return self.graph.tensor(name, value.view(-1, *[1] * trailing_axes).to(self.dtype))
        return self._floats(module, leaf, value)

    def scales(self, module: nn.Module) -> LayerScales | None:
        return self._scales.get(self.paths[module])

    def floats(self, module: Any) -> Operands:
        path = self.paths[module]
        bias = None if module.bias is None else self._read(f"{path}.bias")
        return Operands(self._read(f"{path}.weight"), bias)

    def operands(self, module: Any, doubling: bool = False) -> Operands:
        """In 8 bits if the module is. Those that an earlier export holds are not rounded again."""
        scales, changed = self.scales(module), self._weights.changed(f"{self.paths[module]}.weight")
        if known := bool(scales and self.graph.earlier and not changed):
            bias = None if module.bias is None else module.bias.to("meta")
            floats = Operands(module.weight.to("meta"), bias)
        else:
            floats = self.floats(module)
        if doubling:
            floats = floats.before_doubling()
        if scales is None:
            return floats
        return (self.quantizer.outline if known else self.quantizer.operands)(floats, scales)

    def linear(self, module: Any, x: str) -> str:
        own = Projection(self.operands(module), self.scales(module))
        return self.projection(module, x, own)

    def projection(self, module: Any, x: str, rewritten: Projection) -> str:
        """A linear, with other numbers than its module's."""
        x = self._input(module, x, rewritten.scales, trailing_axes=0)
        y = self.results[self.paths[module]] = self._linear(module, x, rewritten.operands)
        return y

    def stacked(self, parts: Mapping[Any, Projection], x: str) -> str:
        """8-bit linears with one scale and no bias as one product, their results on a new axis."""
        module, first = next(iter(parts.items()))
        stack = torch.stack([part.operands.weight for part in parts.values()])
        [weight] = self._written(module, replace(first.operands, weight=stack))
        x = self._input(module, x, first.scales, trailing_axes=0)
        return self._product_of(parts, x, self.op(module, "Transpose", weight, perm=[0, 2, 1]))

    def side_by_side(self, parts: Mapping[Any, Projection], x: str) -> list[str]:
        """8-bit linears of one width and one quantizer as one product, and the result of each."""
        module, first = next(iter(parts.items()))
        weight, bias = self._written(module, Operands.joined([p.operands for p in parts.values()]))
        x = self._input(module, x, first.scales, trailing_axes=0)
        y = self._product_of(parts, x, self.op(module, "Transpose", weight, perm=[1, 0]))
        each = self.split(module, self.op(module, "Add", y, bias), len(parts), axis=-1)
        self.results |= zip(map(self.paths.__getitem__, parts), each, strict=True)
        return each

    def linear_halves(self, module: Any, x: str) -> list[str]:
        """Two linears, as splitting one's output is a copy, and keeps GELU out of its kernel."""
        operands = self.operands(module)
        x = self._input(module, x, self.scales(module), trailing_axes=0)
        if operands.scale is not None and self.lowering.bare_products:
            # One kernel follows either way, and it reads both halves where they lie.
            return self.halves(module, self._linear(module, x, operands), axis=-1)
        return [self._linear(module, x, half) for half in operands.halves()]

    def conv(self, module: Any, x: str, pads: list[int] | None = None) -> str:
        pads = pads or list(module.padding * 2)
        return self._conv(module, x, self.operands(module), pads, module.stride)

    def doubling_conv(self, module: Any, x: str) -> str:
        """Equal to repeating each pixel 2x2 and then the 3x3 `module`, at 4/9 of the arithmetic."""
        operands = self.operands(module, doubling=True)
        y = self._conv(module, x, operands, [1] * 4, (1, 1))
        y = self.op(module, "DepthToSpace", y, blocksize=2)
        inside = (self.graph.integers(*part) for part in ((1, 1), (-1, -1), (2, 3)))
        return self.op(module, "Slice", y, *inside)

    def layer_norm(self, module: Any, x: str) -> str:
        affine = (self.parameter(module, leaf) for leaf in ("weight", "bias"))
        return self.op(module, "LayerNormalization", x, *affine, axis=-1, epsilon=module.eps)

    def group_norm(self, module: Any, x: str) -> str:
        # ONNX's GroupNormalization changed meaning at opset 21. Every runtime knows this form.
        groups = module.num_groups
        neutral = (self.constant(module, fill(groups)) for fill in (torch.ones, torch.zeros))
        y = self.reshape(module, x, 0, groups, -1)
        y = self.op(module, "InstanceNormalization", y, *neutral, epsilon=module.eps)
        y = self.op(module, "Reshape", y, self.op(module, "Shape", x))
        y = self.op(module, "Mul", y, self.parameter(module, "weight", 2))
        return self.op(module, "Add", y, self.parameter(module, "bias", 2))

    def silu(self, module: nn.Module, x: str) -> str:
        return self.op(module, "Mul", x, self.op(module, "Sigmoid", x))

    def attend(
        self, module: nn.Module, qkv: list[str], heads: int, head_size: int, mask: str | None = None
    ) -> str:
        """Multi-head attention over (batch, tokens, width), in the form that TensorRT fuses."""
        path, scale = self.paths[module], head_size**-0.5
        ranges = self.attentions.get(path)
        orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        q, k, v = (
            self.op(
                module, "Transpose", self.reshape(module, x, 0, 0, heads, head_size), perm=order
            )
            for x, order in zip(qkv, orders, strict=True)
        )
        q = self.op(module, "Mul", q, self.constant(module, scale))
        if ranges:
            amaxes = (ranges.qkv_amax * torch.tensor([scale, 1, 1])).tolist()
            q, k, v = (
                self.quantizer.activation(f"{path}.{part}", x, amax)
                for part, x, amax in zip("qkv", (q, k, v), amaxes, strict=True)
            )
        y = self.op(module, "Transpose", self.mix(module, q, k, v, mask), perm=orders[0])
        return self.reshape(module, y, 0, 0, heads * head_size)

    def mix(self, module: nn.Module, q: str, k: str, v: str, mask: str | None = None) -> str:
        """Attention over heads that are split, with `k` transposed and the scale already in."""
        path, scores = self.paths[module], self.op(module, "MatMul", q, k)
        if mask:
            scores = self.op(module, "Add", scores, mask)
        shares = self.op(module, "Softmax", scores, axis=-1)
        if path in self.attentions:
            shares = self.quantizer.activation(f"{path}.softmax", shares, 1.0)
        return self.op(module, "MatMul", shares, v)

    def _product_of(self, modules: Iterable[Any], x: str, weight: str) -> str:
        """Named `a/MatMul+b/MatMul`, as TensorRT names those that it merges."""
        scope = "/MatMul+".join(self.paths[module] for module in modules)
        return self.graph.op(scope, "MatMul", x, weight)

    def _linear(self, module: Any, x: str, operands: Operands) -> str:
        if operands.scale is not None and self.lowering.linears_as_convolutions:
            return self._pointwise(module, x, operands)
        if operands.scale is not None and self.lowering.integer_operators:
            return self._integer(integer.linear, module, x, operands)
        weight, *bias = self._written(module, operands)
        y = self.op(module, "MatMul", x, self.op(module, "Transpose", weight, perm=[1, 0]))
        return self.op(module, "Add", y, *bias) if bias else y

    def _conv(
        self, module: Any, x: str, operands: Operands, pads: list[int], strides: Sequence[int]
    ) -> str:
        scales = self.scales(module)
        if any(pads) and scales and (scales.centre is not None or self.lowering.unsigned_int8):
            # Before centring, which moves the padding's zeros like any others.
            x = self.op(module, "Pad", x, self.graph.integers(0, 0, *pads[:2], 0, 0, *pads[2:]))
            pads = [0] * 4
        x = self._input(module, x, scales, trailing_axes=2)
        if scales and self.lowering.integer_operators:
            return self._integer(partial(integer.conv, strides=strides), module, x, operands)
        geometry = {"kernel_shape": operands.weight.shape[2:], "strides": strides, "pads": pads}
        if operands.scale is None or not operands.scale.ndim or not self.lowering.bare_products:
            return self.op(module, "Conv", x, *self._written(module, operands), **geometry)
        # Left to apply the channels' scales itself, TensorRT hands FP32 to the kernel that does.
        common = operands.scale.median()
        bare = self._written(module, Operands(operands.weight, None, common))
        y = self.op(module, "Conv", x, *bare, **geometry)
        for operator, part in (("Mul", operands.scale / common), ("Add", operands.bias)):
            if part is not None:
                y = self.op(module, operator, y, self.constant(module, part.view(-1, 1, 1)))
        return y

    def _pointwise(self, module: Any, x: str, operands: Operands) -> str:
        """A linear as a 1x1 convolution. In a channels-last engine the transposes move nothing."""
        if x not in self._maps:
            row = self.reshape(module, x, 0, 1, -1, module.in_features)
            self._maps[x] = self.op(module, "Transpose", row, perm=[0, 3, 1, 2])
        kernel = replace(operands, weight=operands.weight[:, :, None, None])
        y = self.op(module, "Conv", self._maps[x], *self._written(module, kernel))
        y = self.op(module, "Transpose", y, perm=[0, 2, 3, 1])
        return self.reshape(module, y, 0, -1, len(operands.weight))

    def _integer(self, layer: Callable[..., str], module: Any, x: str, operands: Operands) -> str:
        path = self.paths[module]
        step = self.quantizer.step(self._scales[path].amax).item()
        y = layer(self.graph, path, x, step, operands)
        return y if self.dtype == torch.float32 else self.graph.cast(path, y, self.dtype)

    def _input(self, module: Any, x: str, scales: LayerScales | None, trailing_axes: int) -> str:
        """Quantized if the layer is, once for all the layers that share its scales."""
        path = self.paths[module]
        if scales is None:
            return x
        if (x, scales) not in self._inputs:
            self._inputs[x, scales] = self.quantizer.layer_input(path, x, scales, trailing_axes)
        return self._inputs[x, scales]

    def _written(self, module: Any, operands: Operands) -> list[str]:
        """The weight and, if there is one, the bias."""
        if operands.scale is None:
            weight = self._floats(module, "weight", operands.weight)
        else:
            parts = {"weight": operands.weight, "weight_scale": operands.scale}
            stored = (self.graph.tensor(f"{self.paths[module]}.{k}", x) for k, x in parts.items())
            weight = self.op(module, "DequantizeLinear", *stored, axis=0)
        bias = [] if operands.bias is None else [self._floats(module, "bias", operands.bias)]
        return [weight, *bias]

    def _floats(self, module: nn.Module, leaf: str, value: Tensor) -> str:
        path = self.paths[module]
        narrow = value.ndim > 1 and value.itemsize < self.dtype.itemsize
        if narrow and not self.lowering.wide_weights:
            # Widening in the graph is exact, and halves the file.
            return self.graph.cast(path, self.graph.tensor(f"{path}.{leaf}", value), self.dtype)
        return self.graph.tensor(f"{path}.{leaf}", value.to(self.dtype))

    def _read(self, name: str) -> Tensor:
        value = self._weights[name]
        # 8-bit storage would turn NaN into ordinary numbers, and hide it from every later check.
        # The sum is the quick test, but in 16 bits it can overflow.
        if not (value.sum().isfinite() or value.isfinite().all()):
            raise BytefusionError(f"The checkpoint's {name} holds NaN or infinity.")
        return value
