"""The operations that the blocks are built from, in portable PyTorch.

These define the results; `kernels.ops.TritonOps` overrides them on a GPU. Channels are on the last
axis. An operation with a `quantizer` returns the input of the layer that has that quantizer.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bytefusion.engines.protocol import Work
from bytefusion.engines.pytorch.layers import (
    GroupNorm,
    InputQuantizer,
    Layer,
    LayerNorm,
    get_unit_scale,
)
from bytefusion.engines.pytorch.trace import record_launch


class TorchOps:
    def compile_kernels(self, run: Callable[[], object]) -> None:
        """Compile the kernels that `run` would launch, if there are any to compile."""

    def get_attention_dtype(self, qkv: Layer, head_size: int) -> torch.dtype:
        """Return the dtype in which `attention` should get the outputs of `qkv`."""
        return qkv.output_dtype

    def quantize(self, x: Tensor, quantizer: InputQuantizer | None) -> Tensor:
        if quantizer is None:
            return x
        y = _quantize(x.float(), quantizer, x.dtype)
        record_launch(Work.QUANTIZE, "quantize")
        return y

    def apply_layer(self, layer: Layer, x: Tensor) -> Tensor:
        """Return the output of `layer` for a float input."""
        return self.gemm(layer, self.quantize(x, layer.quantizer))

    def gemm(self, layer: Layer, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `layer(x) + residual`. `x` has been through `layer.quantizer`."""
        bias = None
        if layer.quantizer is not None:
            y = _run_quantized_layer(layer, x)
        elif layer.is_linear:
            y = F.linear(x, layer.weight, layer.bias)
        else:
            y = F.conv2d(x.permute(0, 3, 1, 2), layer.weight, None, layer.stride, layer.padding)
            y = y.permute(0, 2, 3, 1).contiguous()
            bias = layer.bias  # PyTorch would add it in a slow pass over memory
        record_gemm(layer, "PyTorch")
        return self.add(y, residual, bias)

    def update_residual(
        self, layer: Layer, x: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return `layer(x) + residual` as two terms, which the next operation adds."""
        return residual, self.gemm(layer, x)

    def gemm_geglu(self, layer: Layer, x: Tensor, quantizer: InputQuantizer | None) -> Tensor:
        """Return `value * gelu(gate)`, the first and second half of the outputs of `layer`."""
        value, gate = self.gemm(layer, x).float().chunk(2, -1)
        y = _quantize(value * F.gelu(gate), quantizer, layer.output_dtype)
        record_launch(Work.OTHER, "geglu")
        return y

    def add(
        self,
        x: Tensor,
        other: Tensor | None,
        bias: Tensor | None = None,
        quantizer: InputQuantizer | None = None,
    ) -> Tensor:
        """Return `x + other + bias`. `other` has the shape of `x`, and `bias` is (channels,)."""
        terms = [term for term in (other, bias) if term is not None]
        if not terms:
            return self.quantize(x, quantizer)
        y = _quantize(sum(terms, x.float()), quantizer, x.dtype)
        record_launch(Work.OTHER, "add")
        return y

    def layer_norm(
        self, x: Tensor, update: Tensor | None, norm: LayerNorm
    ) -> tuple[Tensor, Tensor]:
        """Return `x + update` and its norm."""
        if update is not None:
            x = x + update
        y = F.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps)
        y = _convert(y, norm.output_dtype)
        record_launch(Work.OTHER, "layer_norm")
        return x, y

    def group_norm(
        self,
        x: Tensor,
        norm: GroupNorm,
        quantizer: InputQuantizer | None = None,
        *,
        silu: bool,
        shift: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return `x` with the channels of `skip` appended, and the norm of that plus `shift`.

        `x` and `skip` are (batch, height, width, channels); `shift` is (batch or 1, channels).
        """
        if skip is not None:
            x = torch.cat([x, skip], 3)
        y = x if shift is None else x + shift[:, None, None]
        weight, bias = norm.weight.to(x.dtype), norm.bias.to(x.dtype)
        y = F.group_norm(y.movedim(3, 1), norm.group_count, weight, bias, norm.eps).movedim(1, 3)
        y = _quantize(F.silu(y) if silu else y, quantizer, x.dtype)
        record_launch(Work.OTHER, "group_norm")
        return x, y

    def attention(self, q: Tensor, k: Tensor, v: Tensor, head_count: int, out: Layer) -> Tensor:
        """Return the input of the output projection `out`. All are (batch, tokens, channels)."""
        q, k, v = (x.view(*x.shape[:2], head_count, -1).transpose(1, 2) for x in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        record_attention(out, y.dtype, "PyTorch")
        return self.quantize(y, out.quantizer)

    def project_and_attend(
        self, query: Layer, x: Tensor, k: Tensor, v: Tensor, head_count: int, out: Layer
    ) -> Tensor:
        """Return `attention` with `query(x)` as the queries."""
        return self.attention(self.gemm(query, x), k, v, head_count, out)

    def interleave(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return the upsampled map, from the four planes of a sub-pixel convolution plus `bias`.

        `x` is (batch, height + 1, width + 1, 4 * channels); see `Operands.before_doubling`.
        """
        blocks = torch.unflatten(x if bias is None else x + bias, 3, (2, 2, -1)).transpose(2, 3)
        y = blocks.flatten(3, 4).flatten(1, 2)[:, 1:-1, 1:-1].contiguous()
        record_launch(Work.REFORMAT, "interleave")
        return y


def record_gemm(layer: Layer, library: str) -> None:
    operator = "Linear" if layer.is_linear else "Conv2d"
    record_launch(Work.MATRIX, operator, layer.names, layer.weight.dtype, library)


def record_attention(out: Layer, dtype: torch.dtype, library: str) -> None:
    module = out.names[0].removesuffix(".to_out.0")
    record_launch(Work.ATTENTION, "attention", [module], dtype, library)


def _run_quantized_layer(layer: Layer, x: Tensor) -> Tensor:
    """PyTorch has 8-bit matmuls only, so a convolution is a matmul over each pixel's window."""
    assert layer.scale is not None and layer.bias is not None
    if not layer.is_linear:
        size = layer.weight.shape[1]
        windows = x.unfold(1, size, layer.stride).unfold(2, size, layer.stride)
        x = windows.movedim(3, -1).flatten(3)
    rows = x.flatten(0, -2).contiguous()
    columns = layer.weight.flatten(1).T
    if x.dtype is torch.int8:
        y = torch._int_mm(rows, columns)
    else:
        one = get_unit_scale(x.device)
        y = torch._scaled_mm(rows, columns, one, one, out_dtype=torch.float32)
    y = torch.addcmul(layer.bias, y, layer.scale)
    return y.to(layer.output_dtype).view(*x.shape[:-1], -1)


def _quantize(y: Tensor, quantizer: InputQuantizer | None, float_dtype: torch.dtype) -> Tensor:
    if quantizer is None:
        return y.to(float_dtype)
    if quantizer.padding:
        y = F.pad(y, (0, 0, *[quantizer.padding] * 4))
    return _convert(torch.addcmul(quantizer.offset, y, quantizer.factor), quantizer.dtype)


def _convert(y: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to `dtype`, saturating if it has 8 bits."""
    if dtype is torch.int8:
        y = y.round().clamp(-128, 127)
    elif dtype is torch.float8_e4m3fn:
        y = y.clamp(-448, 448)
    return y.to(dtype)
