"""The operations of `TorchOps` on a GPU: selects a Triton kernel or a library call for each."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from bytefusion.engines.protocol import Work
from bytefusion.engines.pytorch.kernels import attention, elementwise, gemm, launch, norms
from bytefusion.engines.pytorch.kernels.gpu import GpuSpec
from bytefusion.engines.pytorch.layers import (
    GroupNorm,
    InputQuantizer,
    Layer,
    LayerNorm,
    get_unit_scale,
)
from bytefusion.engines.pytorch.ops import TorchOps, record_attention, record_gemm
from bytefusion.engines.pytorch.trace import record_launch

_CUBLAS_ALIGNMENT = 16  # elements, of both sides of an FP8 weight
_MAX_FP16_KEYS = 2048  # past this cuDNN is faster than online softmax in Triton


class TritonOps(TorchOps):
    def __init__(self, gpu: GpuSpec) -> None:
        self._gpu = gpu

    def compile_kernels(self, run: Callable[[], object]) -> None:
        launch.compile_kernels(run)

    def get_attention_dtype(self, qkv: Layer, head_size: int) -> torch.dtype:
        """BF16 allows the faster softmax. Its rounding is small beside that of an 8-bit `qkv`."""
        if qkv.quantizer is not None and self._has_attention_kernel(head_size, qkv.output_dtype):
            return torch.bfloat16
        return qkv.output_dtype

    def quantize(self, x: Tensor, quantizer: InputQuantizer | None) -> Tensor:
        if quantizer is None:
            return x
        y = elementwise.run_affine(x, quantizer)
        record_launch(Work.QUANTIZE, "quantize")
        return y

    def gemm(self, layer: Layer, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if layer.quantizer is None:
            return super().gemm(layer, x, residual)
        if residual is None and self._prefers_cublas(layer):
            assert layer.scale is not None
            y = torch._scaled_mm(
                x.flatten(0, -2),
                layer.weight.T,
                layer.scale[0],
                get_unit_scale(x.device),
                layer.bias,
                out_dtype=layer.output_dtype,
                use_fast_accum=True,
            )
            record_gemm(layer, "cuBLAS")
            return y.view(*x.shape[:-1], -1)
        y = gemm.run_gemm(layer, x, self._gpu, residual=residual)
        record_gemm(layer, "Triton")
        return y

    def update_residual(
        self, layer: Layer, x: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        if layer.quantizer is None or self._prefers_cublas(layer):
            return super().update_residual(layer, x, residual)
        return self.gemm(layer, x, residual), None

    def gemm_geglu(self, layer: Layer, x: Tensor, quantizer: InputQuantizer | None) -> Tensor:
        if layer.quantizer is None:
            y = elementwise.run_geglu(self.gemm(layer, x), quantizer)
            record_launch(Work.OTHER, "geglu")
        else:
            y = gemm.run_gemm(layer, x, self._gpu, gated=True, quantizer=quantizer)
            record_gemm(layer, "Triton")
        return y

    def add(
        self,
        x: Tensor,
        other: Tensor | None,
        bias: Tensor | None = None,
        quantizer: InputQuantizer | None = None,
    ) -> Tensor:
        if other is None and bias is None:
            return self.quantize(x, quantizer)
        y = elementwise.run_affine(x, quantizer, other=other, bias=bias)
        record_launch(Work.OTHER, "add")
        return y

    def layer_norm(
        self, x: Tensor, update: Tensor | None, norm: LayerNorm
    ) -> tuple[Tensor, Tensor]:
        outputs = norms.run_layer_norm(x, update, norm)
        record_launch(Work.OTHER, "layer_norm")
        return outputs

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
        x, sums = norms.run_channel_sums(x, skip, self._gpu)
        record_launch(Work.OTHER, "channel_sums")
        gain, bias = norms.run_group_statistics(x, sums, shift, norm)
        record_launch(Work.OTHER, "group_statistics")
        y = elementwise.run_affine(x, quantizer, gain=gain, bias=bias, silu=silu)
        record_launch(Work.OTHER, "group_norm")
        return x, y

    def attention(self, q: Tensor, k: Tensor, v: Tensor, head_count: int, out: Layer) -> Tensor:
        is_faster = q.dtype is torch.bfloat16 or k.shape[1] <= _MAX_FP16_KEYS
        if not (is_faster and self._has_attention_kernel(q.shape[2] // head_count, q.dtype)):
            return super().attention(q, k, v, head_count, out)
        y = attention.run_attention(q, k, v, head_count, out.quantizer, out.output_dtype)
        record_attention(out, q.dtype, "Triton")
        return y

    def project_and_attend(
        self, query: Layer, x: Tensor, k: Tensor, v: Tensor, head_count: int, out: Layer
    ) -> Tensor:
        can_fuse = (
            query.quantizer is not None
            and k.shape[1] <= attention.MAX_PROJECTED_KEYS
            and self._has_attention_kernel(k.shape[2] // head_count, k.dtype)
        )
        if not can_fuse:
            return super().project_and_attend(query, x, k, v, head_count, out)
        y = attention.run_projected_attention(query, x, k, v, head_count, out.quantizer)
        record_gemm(query, "Triton, with its attention")
        record_attention(out, k.dtype, "Triton, in the kernel of to_q")
        return y

    def interleave(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = elementwise.run_interleave(x, bias)
        record_launch(Work.REFORMAT, "interleave")
        return y

    def _has_attention_kernel(self, head_size: int, dtype: torch.dtype) -> bool:
        return (
            self._gpu.runs_tma_kernels and head_size in attention.HEAD_SIZES and dtype.itemsize == 2
        )

    def _prefers_cublas(self, layer: Layer) -> bool:
        return (
            layer.is_linear
            and layer.weight.dtype is torch.float8_e4m3fn
            and layer.output_dtype.itemsize == 2
            and all(length % _CUBLAS_ALIGNMENT == 0 for length in layer.weight.shape)
        )
