"""The ONNX form of diffusers' blocks, which the UNet and the VAE share."""

from __future__ import annotations

from typing import Any

from torch import nn

from bytefusion.graphs.layers import Layers
from bytefusion.graphs.rows import Rows


def norm_silu_conv(layers: Layers, norm: Any, conv: Any, x: str) -> str:
    return layers.conv(conv, layers.silu(norm, layers.group_norm(norm, x)))


def resnet(layers: Layers, block: Any, x: str, time: str | None = None) -> str:
    """`time` is the time embedding, already through its SiLU."""
    y = norm_silu_conv(layers, block.norm1, block.conv1, x)
    if time:
        shift = layers.reshape(block, layers.linear(block.time_emb_proj, time), 0, -1, 1, 1)
        y = layers.op(block, "Add", y, shift)
    y = norm_silu_conv(layers, block.norm2, block.conv2, y)
    if block.conv_shortcut is not None:
        x = layers.conv(block.conv_shortcut, x)
    return layers.op(block, "Add", x, y)


def downsample(layers: Layers, sampler: Any, x: str) -> str:
    # Without padding of its own (the VAE), diffusers pads the bottom and right edges.
    return layers.conv(sampler.conv, x, pads=None if sampler.padding else [0, 0, 1, 1])


def upsample(layers: Layers, sampler: Any, x: str, like: str | None = None) -> str:
    """Double the size, or reach that of `like`, which is one less wherever that is odd."""
    if like is None:
        return layers.doubling_conv(sampler.conv, x)
    parts = layers.op(sampler, "Shape", x, end=2), layers.op(sampler, "Shape", like, start=2)
    size = layers.op(sampler, "Concat", *parts, axis=0)
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    y = layers.conv(sampler.conv, layers.op(sampler, "Resize", x, "", "", size, **nearest))
    if layers.lowering.cut_unet:
        layers.if_even[y] = layers.doubling_conv(sampler.conv, x)
    return y


def spatial_attention(layers: Layers, block: Any, x: str, context: str | None = None) -> str:
    """The UNet's transformer or, without `context`, the VAE's one attention, on a feature map."""
    if context is None:
        sequences = _Sequences(layers, block, x, "")
        y = sequences.from_map(layers.group_norm(block.group_norm, x), block.query_dim)
        return layers.op(block, "Add", sequences.to_map(sequences.attention(block, y)), x)
    tokens = (Rows if layers.lowering.token_rows else _Sequences)(layers, block, x, context)
    y = layers.group_norm(block.norm, x)
    if linear := isinstance(block.proj_in, nn.Linear):
        y = layers.linear(block.proj_in, tokens.from_map(y, block.proj_in.in_features))
    else:
        y = tokens.from_map(layers.conv(block.proj_in, y), block.proj_in.out_channels)
    for inner in block.transformer_blocks:
        y = _transformer_block(layers, tokens, inner, y)
    y = tokens.to_map(layers.linear(block.proj_out, y) if linear else y)
    return layers.op(block, "Add", y if linear else layers.conv(block.proj_out, y), x)


def _transformer_block(layers: Layers, tokens: Rows | _Sequences, block: Any, x: str) -> str:
    y = layers.layer_norm(block.norm1, x)
    x = layers.op(block, "Add", tokens.attention(block.attn1, y), x)
    y = layers.layer_norm(block.norm2, x)
    x = layers.op(block, "Add", tokens.attention(block.attn2, y, cross=True), x)
    geglu, _, project = block.ff.net
    value, gate = layers.linear_halves(geglu.proj, layers.layer_norm(block.norm3, x))
    y = layers.op(geglu, "Mul", value, layers.op(geglu, "Gelu", gate))
    return layers.op(block, "Add", layers.linear(project, y), x)


class _Sequences:
    """The tokens of one feature map as diffusers has them: (batch, pixels, width)."""

    def __init__(self, layers: Layers, block: Any, like: str, context: str) -> None:
        self._layers, self._block, self._like, self._context = layers, block, like, context

    def from_map(self, x: str, width: int) -> str:
        layers, block = self._layers, self._block
        return layers.op(block, "Transpose", layers.reshape(block, x, 0, 0, -1), perm=[0, 2, 1])

    def to_map(self, x: str) -> str:
        layers, block = self._layers, self._block
        channels_first = layers.op(block, "Transpose", x, perm=[0, 2, 1])
        return layers.op(block, "Reshape", channels_first, layers.op(block, "Shape", self._like))

    def attention(self, block: Any, x: str, cross: bool = False) -> str:
        context = self._context if cross else x
        sources = ((block.to_q, x), (block.to_k, context), (block.to_v, context))
        qkv = [self._layers.linear(*source) for source in sources]
        y = self._layers.attend(block, qkv, block.heads, block.inner_dim // block.heads)
        return self._layers.linear(block.to_out[0], y)
