"""The replacement for diffusers' `BasicTransformerBlock`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from bytefusion.engines.pytorch.layers import Layer
from bytefusion.engines.pytorch.loader import LayerLoader
from bytefusion.engines.pytorch.ops import TorchOps

type KeysAndValues = tuple[Tensor, Tensor]  # each (batch, prompt tokens, channels)


class TransformerBlock:
    def __init__(self, loader: LayerLoader, ops: TorchOps, block: Any) -> None:
        self._ops = ops
        self._head_count = block.attn1.heads

        attention = block.attn1
        self._qkv = loader.load_parallel_layers(attention.to_q, attention.to_k, attention.to_v)
        self._self_out = loader.load_layer(attention.to_out[0])
        qkv_quantizer = None
        if len(self._qkv) == 1:
            (qkv,) = self._qkv
            qkv_quantizer = qkv.quantizer
            dtype = ops.get_attention_dtype(qkv, attention.inner_dim // attention.heads)
            bias = None if qkv.bias is None else qkv.bias.to(dtype)
            self._qkv = [replace(qkv, bias=bias, output_dtype=dtype)]
        self._self_norm = loader.load_layer_norm(block.norm1, qkv_quantizer)

        attention = block.attn2
        self._query = loader.load_layer(attention.to_q)
        self._kv = loader.load_parallel_layers(attention.to_k, attention.to_v)
        self._cross_out = loader.load_layer(attention.to_out[0])
        self._cross_norm = loader.load_layer_norm(block.norm2, self._query.quantizer)
        # `to_v` has no bias, so for a zero prompt cross-attention adds just the bias of `to_out`.
        assert self._self_out.bias is not None
        bias = (loader.load_bias(attention.to_out[0]) + self._self_out.bias).to(self._self_out.bias)
        self._zero_prompt_out = replace(self._self_out, bias=bias)

        geglu, _, projection = block.ff.net
        self._feed_in = loader.load_layer(geglu.proj)
        self._feed_out = loader.load_layer(projection)
        self._feed_norm = loader.load_layer_norm(block.norm3, self._feed_in.quantizer)

    def project_prompt(self, text: Tensor) -> KeysAndValues:
        keys, values = self._apply_layers(self._kv, text, 2)
        return keys, values

    def __call__(
        self, x: Tensor, update: Tensor | None, prompt: KeysAndValues | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the block's output for the tokens `x + update`, again as two terms.

        `prompt` is None if the prompt's embedding is all zeros.
        """
        ops = self._ops
        x, y = ops.layer_norm(x, update, self._self_norm)
        if len(self._qkv) == 1:  # the norm has quantized `y`
            q, k, v = ops.gemm(self._qkv[0], y).chunk(3, -1)
        else:
            q, k, v = self._apply_layers(self._qkv, y, 3)
        y = ops.attention(q, k, v, self._head_count, self._self_out)

        if prompt is None:
            x, update = ops.update_residual(self._zero_prompt_out, y, x)
        else:
            x, update = ops.update_residual(self._self_out, y, x)
            x, y = ops.layer_norm(x, update, self._cross_norm)
            y = ops.project_and_attend(self._query, y, *prompt, self._head_count, self._cross_out)
            x, update = ops.update_residual(self._cross_out, y, x)

        x, y = ops.layer_norm(x, update, self._feed_norm)
        y = ops.gemm_geglu(self._feed_in, y, self._feed_out.quantizer)
        return ops.update_residual(self._feed_out, y, x)

    def _apply_layers(self, layers: Sequence[Layer], x: Tensor, count: int) -> Sequence[Tensor]:
        """Return the `count` outputs of `layers` from `load_parallel_layers`."""
        outputs = [self._ops.apply_layer(layer, x) for layer in layers]
        return outputs if len(outputs) == count else outputs[0].chunk(count, -1)
