"""Attention with a quantized output, on GPUs with TMA. Tensors are (batch, tokens, channels)."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bytefusion.engines.pytorch.kernels.epilogue import apply_affine, quantize
from bytefusion.engines.pytorch.kernels.gemm import BLOCK_K
from bytefusion.engines.pytorch.kernels.launch import ceil_divide, launch_kernel
from bytefusion.engines.pytorch.layers import InputQuantizer, Layer, get_output_dtype

HEAD_SIZES = (32, 64)
MAX_PROJECTED_KEYS = 128  # that `run_projected_attention` takes

_LOG2_E = tl.constexpr(1.4426950408889634)
# A softmax denominator in this range shows that no significant term under- or overflowed.
_MIN_DENOMINATOR = tl.constexpr(2.0**-80)
_MAX_DENOMINATOR = tl.constexpr(2.0**100)


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


ATTENTION_TILE = Tile(64, 128, 4, 2)
PROJECTED_TILE = Tile(128, MAX_PROJECTED_KEYS, 4, 3)


def run_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    head_count: int,
    quantizer: InputQuantizer | None,
    float_dtype: torch.dtype,
) -> Tensor:
    """Return the attention's output, in `float_dtype` if `quantizer` is None."""
    tile = ATTENTION_TILE
    head_size = q.shape[2] // head_count
    out = q.new_empty(q.shape, dtype=get_output_dtype(quantizer, float_dtype))
    launch_kernel(
        _attention_kernel,
        (ceil_divide(q.shape[1], tile.queries), head_count, len(q)),
        _describe(q, tile.queries, head_size),
        _describe(k, tile.keys, head_size),
        _describe(v, tile.keys, head_size),
        _describe(out, tile.queries, head_size),
        quantizer.factor if quantizer else None,
        quantizer.offset if quantizer else None,
        q.shape[2],
        k.shape[1],
        SHIFTED=q.dtype is not torch.bfloat16,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def run_projected_attention(
    query: Layer, x: Tensor, k: Tensor, v: Tensor, head_count: int, quantizer: InputQuantizer | None
) -> Tensor:
    """Return the attention's output, with the 8-bit `query(x)` computed in the same kernel."""
    tile = PROJECTED_TILE
    head_size = k.shape[2] // head_count
    out = k.new_empty((*x.shape[:2], k.shape[2]), dtype=get_output_dtype(quantizer, k.dtype))
    launch_kernel(
        _projected_attention_kernel,
        (head_count, ceil_divide(x.shape[1], tile.queries), len(x)),
        _describe(x, tile.queries, BLOCK_K.value),
        TensorDescriptor.from_tensor(query.weight, [head_size, BLOCK_K.value]),
        query.scale,
        query.bias,
        _describe(k, tile.keys, head_size),
        _describe(v, tile.keys, head_size),
        _describe(out, tile.queries, head_size),
        quantizer.factor if quantizer else None,
        quantizer.offset if quantizer else None,
        x.shape[2],
        k.shape[2],
        k.shape[1],
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def _describe(x: Tensor, token_count: int, channel_count: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1, token_count, channel_count])


@triton.jit
def _load_block(descriptor, image, token, channel):
    block = descriptor.load([image, token, channel])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def _compute_scores(query, k, image, key, channel, key_count, MASKED: tl.constexpr):
    scores = tl.dot(query, _load_block(k, image, key, channel).T)
    if MASKED:
        is_key = key + tl.arange(0, scores.shape[1]) < key_count
        scores = tl.where(is_key[None, :], scores, float("-inf"))
    return scores


@triton.jit
def _store_head(y, denominator, out, factor, offset, image, token, channel, channel_count):
    y *= (1.0 / denominator)[:, None]
    y = quantize(y, factor, offset, channel + tl.arange(0, y.shape[1]), channel_count, out.dtype)
    out.store([image, token, channel], y.reshape(1, y.shape[0], y.shape[1]))


@triton.jit
def _attend_block(
    y, denominator, maximum, query, k, v, image, key, channel, key_count,
    MASKED: tl.constexpr, SHIFTED: tl.constexpr,
):  # fmt: skip
    """Add one block of keys to the running sums."""
    SCALE: tl.constexpr = _LOG2_E * query.shape[1] ** -0.5
    scores = _compute_scores(query, k, image, key, channel, key_count, MASKED)
    if SHIFTED:
        new_maximum = tl.maximum(maximum, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_maximum[:, None])
        decay = tl.exp2(maximum - new_maximum)
        denominator *= decay
        y *= decay[:, None]
        maximum = new_maximum
    else:
        weights = tl.exp2(scores * SCALE)
    denominator += tl.sum(weights, 1)
    y = tl.dot(weights.to(v.dtype), _load_block(v, image, key, channel), y)
    return y, denominator, maximum


@triton.jit
def _attend(query, k, v, image, channel, key_count, SHIFTED: tl.constexpr):
    """Return softmax's numerators times V, and its denominators.

    `SHIFTED` subtracts the running maximum from the scores. Without it, the numerators need BF16's
    exponent range.
    """
    maximum = tl.full((query.shape[0],), float("-inf"), tl.float32)
    denominator = tl.zeros_like(maximum)
    y = tl.zeros(query.shape, tl.float32)
    last_key = key_count - key_count % k.block_shape[1]
    for key in range(0, last_key, k.block_shape[1]):
        y, denominator, maximum = _attend_block(
            y, denominator, maximum, query, k, v, image, key, channel, key_count, False, SHIFTED
        )
    if last_key < key_count:
        y, denominator, maximum = _attend_block(
            y, denominator, maximum, query, k, v, image, last_key, channel, key_count, True, SHIFTED
        )
    return y, denominator


@triton.jit(do_not_specialize=["key_count"])
def _attention_kernel(
    q, k, v, out, factor, offset, channel_count, key_count, SHIFTED: tl.constexpr
):
    token = tl.program_id(0) * q.block_shape[1]
    channel = tl.program_id(1) * q.block_shape[2]
    image = tl.program_id(2)
    query = _load_block(q, image, token, channel)
    y, denominator = _attend(query, k, v, image, channel, key_count, SHIFTED)
    if not SHIFTED:
        in_range = (denominator > _MIN_DENOMINATOR) & (denominator < _MAX_DENOMINATOR)
        if tl.min(in_range.to(tl.int32)) == 0:
            y, denominator = _attend(query, k, v, image, channel, key_count, True)
    _store_head(y, denominator, out, factor, offset, image, token, channel, channel_count)


@triton.jit(do_not_specialize=["key_count"])
def _projected_attention_kernel(
    x, weight, scale, bias, k, v, out, factor, offset, input_count, channel_count, key_count
):
    BLOCK_M: tl.constexpr = x.block_shape[1]
    HEAD_SIZE: tl.constexpr = weight.block_shape[0]
    SUM: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    channel = tl.program_id(0) * HEAD_SIZE
    token = tl.program_id(1) * BLOCK_M
    image = tl.program_id(2)
    accumulator = tl.zeros((BLOCK_M, HEAD_SIZE), SUM)
    for first in range(0, input_count, BLOCK_K):
        inputs = _load_block(x, image, token, first)
        accumulator = tl.dot(inputs, weight.load([channel, first]).T, accumulator, out_dtype=SUM)
    column = channel + tl.arange(0, HEAD_SIZE)
    query = apply_affine(accumulator, scale, bias, column, channel_count).to(k.dtype)

    scores = _compute_scores(query, k, image, 0, channel, key_count, True)
    SCALE: tl.constexpr = _LOG2_E * HEAD_SIZE**-0.5
    weights = tl.exp2(scores * SCALE - (tl.max(scores, 1) * SCALE)[:, None])
    y = tl.dot(weights.to(v.dtype), _load_block(v, image, 0, channel))
    _store_head(y, tl.sum(weights, 1), out, factor, offset, image, token, channel, channel_count)
