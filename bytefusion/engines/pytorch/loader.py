"""Loads a component's layers onto the device, from the engine's file or from the checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bytefusion.engines.pytorch.layers import GroupNorm, InputQuantizer, Layer, LayerNorm
from bytefusion.engines.pytorch.weights import DOUBLING, read_floats
from bytefusion.models.weights import Weights


class LayerLoader:
    """`root` is the weightless stock module, and `quantized` the tensors of the engine's file."""

    def __init__(
        self,
        root: nn.Module,
        weights: Weights,
        quantized: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._paths = {module: path for path, module in root.named_modules()}
        self._weights = weights
        self._quantized = quantized
        self._dtype = dtype
        self._device = device
        self.weight_bytes = 0

    def load_bias(self, module: Any) -> Tensor:
        """Return the checkpoint's bias in FP32, without the corrections of quantization."""
        return self._load_vector(module, "bias")

    def load_group_norm(self, module: Any) -> GroupNorm:
        weight = self._load_vector(module, "weight")
        return GroupNorm(weight, self.load_bias(module), module.eps, module.num_groups)

    def load_layer_norm(self, module: Any, quantizer: InputQuantizer | None) -> LayerNorm:
        """Return the norm with its consumer's `quantizer` folded into it."""
        weight = self._load_vector(module, "weight")
        bias = self.load_bias(module)
        if quantizer is None:
            return LayerNorm(weight, bias, module.eps, self._dtype)
        bias = torch.addcmul(quantizer.offset, bias, quantizer.factor)
        return LayerNorm(weight * quantizer.factor, bias, module.eps, quantizer.dtype)

    def load_parallel_layers(self, *modules: Any) -> list[Layer]:
        """Load layers that read one tensor: as one, unless only some of them are quantized."""
        is_quantized = {f"{self._paths[module]}/weight" in self._quantized for module in modules}
        if len(is_quantized) > 1:
            return [self.load_layer(module) for module in modules]
        return [self.load_layer(*modules)]

    def load_layer(self, *modules: Any, subpixel: bool = False) -> Layer:
        """Load `modules` as one layer. With `subpixel`, in `Operands.before_doubling`'s form."""
        paths = [self._paths[module] for module in modules]
        keys = [path + DOUBLING for path in paths] if subpixel else paths
        stride = getattr(modules[0], "stride", [1])[0]
        padding = getattr(modules[0], "padding", [0])[0]
        if f"{keys[0]}/weight" in self._quantized:
            weight = self._load_quantized(keys, "weight")
            bias = self._load_quantized(keys, "bias").to(self._dtype)
            factor = self._load_quantized(keys[:1], "factor")
            offset = self._load_quantized(keys[:1], "offset")
            quantizer = InputQuantizer(factor, offset, weight.dtype, padding)
            scale = self._load_quantized(keys, "scale")
            layer = Layer(paths, weight, bias, self._dtype, stride, padding, scale, quantizer)
        else:
            layer = Layer(paths, *self._load_floats(keys), self._dtype, stride, padding)
        self.weight_bytes += layer.weight.nbytes
        return layer

    def _load_floats(self, keys: list[str]) -> tuple[Tensor, Tensor | None]:
        operands = read_floats(self._weights, keys, self._device)
        weight = operands.weight.to(self._dtype)
        if weight.shape[2:] == (1, 1):
            weight = weight.flatten(1)
        elif weight.ndim == 4:
            weight = weight.contiguous(memory_format=torch.channels_last)
        return weight, None if operands.bias is None else operands.bias.to(self._dtype)

    def _load_quantized(self, keys: Sequence[str], part: str) -> Tensor:
        # torch.cat copies, so the result never refers to the mapped file.
        return torch.cat([self._quantized[f"{key}/{part}"].to(self._device) for key in keys])

    def _load_vector(self, module: Any, name: str) -> Tensor:
        vector = self._weights[f"{self._paths[module]}.{name}"]
        return vector.to(self._device, torch.float32, copy=True)
