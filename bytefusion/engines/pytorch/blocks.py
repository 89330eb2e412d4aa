"""Replacements for diffusers' blocks that keep channels last and quantize in fused operations.

Their `forward` methods take and return (batch, channels, height, width) views, as the stock
modules around them expect.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from bytefusion.engines.pytorch.layers import Layer
from bytefusion.engines.pytorch.loader import LayerLoader
from bytefusion.engines.pytorch.ops import TorchOps
from bytefusion.engines.pytorch.transformer import KeysAndValues, TransformerBlock


def replace_blocks(model: nn.Module, loader: LayerLoader, ops: TorchOps) -> None:
    """Replace the blocks of the weightless `model` in place, loading their weights."""
    modules = list(model.named_modules())
    resnets = [block for _, block in modules if type(block).__name__ == "ResnetBlock2D"]
    time_projection = TimeProjection(loader, ops, resnets)
    for path, block in reversed(modules):  # children before their parents
        match type(block).__name__:
            case "ResnetBlock2D":
                model.set_submodule(path, Resnet(loader, ops, block, time_projection))
            case "Downsample2D":
                model.set_submodule(path, Downsample(loader, ops, block))
            case "Upsample2D":
                model.set_submodule(path, Upsample(loader, ops, block))
            case "Transformer2DModel":
                model.set_submodule(path, Transformer(loader, ops, block))
            case "Attention" if block.group_norm is not None:
                model.set_submodule(path, VaeAttention(loader, ops, block))
            case "UpBlock2D" | "CrossAttnUpBlock2D":
                model.set_submodule(path, UpBlock(block))
            case _ if hasattr(block, "conv_norm_out"):
                block.conv_norm_out = OutputNorm(loader, ops, block.conv_norm_out)
                block.conv_act = nn.Identity()


class TimeProjection:
    """The `time_emb_proj` layers of all resnets, computed as one linear for each embedding."""

    def __init__(self, loader: LayerLoader, ops: TorchOps, resnets: Sequence[Any]) -> None:
        modules = [resnet.time_emb_proj for resnet in resnets if resnet.time_emb_proj is not None]
        self._ops = ops
        self._layer = loader.load_layer(*modules) if modules else None
        self._embedding: Tensor | None = None
        self.columns: dict[nn.Module, slice] = {}
        start = 0
        for module in modules:
            self.columns[module] = slice(start, start + module.out_features)
            start += module.out_features

    def add_bias(self, columns: slice, bias: Tensor) -> None:
        assert self._layer is not None and self._layer.bias is not None
        self._layer.bias[columns] += bias

    def __call__(self, embedding: Tensor) -> Tensor:
        if embedding is not self._embedding:
            assert self._layer is not None
            self._output = self._ops.gemm(self._layer, F.silu(embedding))
            self._embedding = embedding
        return self._output


class Resnet(nn.Module):
    def __init__(
        self, loader: LayerLoader, ops: TorchOps, block: Any, time_projection: TimeProjection
    ) -> None:
        super().__init__()
        self.ops = ops
        self.norm1 = loader.load_group_norm(block.norm1)
        self.norm2 = loader.load_group_norm(block.norm2)
        self.conv1, bias = _split_float_bias(loader.load_layer(block.conv1))
        self.conv2 = loader.load_layer(block.conv2)
        self.shortcut = None
        if block.conv_shortcut is not None:
            self.shortcut = loader.load_layer(block.conv_shortcut)
        self.time_projection = time_projection
        self.time_columns = time_projection.columns.get(block.time_emb_proj)
        self.shift = None if bias is None else bias[None]
        if bias is not None and self.time_columns is not None:
            time_projection.add_bias(self.time_columns, bias)

    def forward(self, x: Tensor, temb: Tensor | None = None, skip: Tensor | None = None) -> Tensor:
        ops = self.ops
        skip = None if skip is None else _to_channels_last(skip)
        x = _to_channels_last(x)
        x, y = ops.group_norm(x, self.norm1, self.conv1.quantizer, silu=True, skip=skip)
        y = ops.gemm(self.conv1, y)
        shift = self.shift if temb is None else self.time_projection(temb)[:, self.time_columns]
        _, y = ops.group_norm(y, self.norm2, self.conv2.quantizer, silu=True, shift=shift)
        residual = x if self.shortcut is None else ops.apply_layer(self.shortcut, x)
        return _to_channels_first(ops.gemm(self.conv2, y, residual))


class UpBlock(nn.Module):
    """Passes each skip connection to its resnet, whose norm does the concatenation."""

    has_cross_attention = False  # so the stock UNet passes no prompt, which is projected already

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.resnets = block.resnets
        self.attentions = getattr(block, "attentions", ())
        self.upsamplers = block.upsamplers or ()

    def forward(
        self,
        hidden_states: Tensor,
        temb: Tensor,
        res_hidden_states_tuple: Sequence[Tensor],
        upsample_size: Sequence[int] | None,
    ) -> Tensor:
        x = hidden_states
        for index, skip in enumerate(reversed(res_hidden_states_tuple)):
            x = self.resnets[index](x, temb, skip)
            if self.attentions:
                (x,) = self.attentions[index](x)
        for upsampler in self.upsamplers:
            x = upsampler(x, upsample_size)
        return x


class OutputNorm(nn.Module):
    """The group norm and SiLU before `conv_out`."""

    def __init__(self, loader: LayerLoader, ops: TorchOps, norm: Any) -> None:
        super().__init__()
        self.ops = ops
        self.norm = loader.load_group_norm(norm)

    def forward(self, x: Tensor) -> Tensor:
        _, y = self.ops.group_norm(_to_channels_last(x), self.norm, silu=True)
        return _to_channels_first(y)


class Downsample(nn.Module):
    def __init__(self, loader: LayerLoader, ops: TorchOps, block: Any) -> None:
        super().__init__()
        self.ops = ops
        self.conv = loader.load_layer(block.conv)

    def forward(self, x: Tensor) -> Tensor:
        if not self.conv.padding:  # a VAE pads the bottom and right edges only
            x = F.pad(x, (0, 1, 0, 1))
        return _to_channels_first(self.ops.apply_layer(self.conv, _to_channels_last(x)))


class Upsample(nn.Module):
    def __init__(self, loader: LayerLoader, ops: TorchOps, block: Any) -> None:
        super().__init__()
        self.ops = ops
        self.conv = loader.load_layer(block.conv)
        subpixel_conv = loader.load_layer(block.conv, subpixel=True)
        self.subpixel_conv, self.subpixel_bias = _split_float_bias(subpixel_conv)

    def forward(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        if size is not None and list(size) != [2 * length for length in x.shape[2:]]:
            x = _to_channels_last(F.interpolate(x, size))
            return _to_channels_first(self.ops.apply_layer(self.conv, x))
        planes = self.ops.apply_layer(self.subpixel_conv, _to_channels_last(x))
        return _to_channels_first(self.ops.interleave(planes, self.subpixel_bias))


class Transformer(nn.Module):
    """`prompt` must be set before `forward`: from `project_prompt`, or None for a zero prompt."""

    def __init__(self, loader: LayerLoader, ops: TorchOps, block: Any) -> None:
        super().__init__()
        self.ops = ops
        self.norm = loader.load_group_norm(block.norm)
        self.proj_in = loader.load_layer(block.proj_in)
        self.proj_out = loader.load_layer(block.proj_out)
        self.blocks = [TransformerBlock(loader, ops, inner) for inner in block.transformer_blocks]
        self.prompt: Sequence[KeysAndValues] | None = None

    def project_prompt(self, text: Tensor) -> list[KeysAndValues]:
        return [block.project_prompt(text) for block in self.blocks]

    def forward(self, x: Tensor, **_unused: object) -> tuple[Tensor]:
        ops = self.ops
        x = _to_channels_last(x)
        _, y = ops.group_norm(x, self.norm, self.proj_in.quantizer, silu=False)
        tokens = ops.gemm(self.proj_in, y).flatten(1, 2)
        update = None
        for index, block in enumerate(self.blocks):
            tokens, update = block(tokens, update, self.prompt[index] if self.prompt else None)
        y = ops.add(tokens, update, quantizer=self.proj_out.quantizer)
        return (_to_channels_first(ops.gemm(self.proj_out, y.view(*x.shape[:3], -1), x)),)


class VaeAttention(nn.Module):
    def __init__(self, loader: LayerLoader, ops: TorchOps, block: Any) -> None:
        super().__init__()
        self.ops = ops
        self.head_count = block.heads
        self.norm = loader.load_group_norm(block.group_norm)
        self.qkv = loader.load_layer(block.to_q, block.to_k, block.to_v)
        self.out = loader.load_layer(block.to_out[0])

    def forward(self, x: Tensor, **_unused: object) -> Tensor:
        ops = self.ops
        x = _to_channels_last(x)
        _, y = ops.group_norm(x, self.norm, self.qkv.quantizer, silu=False)
        q, k, v = ops.gemm(self.qkv, y).flatten(1, 2).chunk(3, -1)
        y = ops.attention(q, k, v, self.head_count, self.out)
        return _to_channels_first(ops.gemm(self.out, y.reshape(x.shape), x))


def _split_float_bias(conv: Layer) -> tuple[Layer, Tensor | None]:
    """Take the bias out of a float convolution, for the next operation to add at no cost."""
    if conv.quantizer is not None:
        return conv, None
    return replace(conv, bias=None), conv.bias


def _to_channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _to_channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)
