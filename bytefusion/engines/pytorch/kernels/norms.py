"""Layer norm, and the statistics of group norm, over channels-last tensors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bytefusion.engines.pytorch.kernels.elementwise import BLOCK_CHANNELS, BLOCK_ROWS
from bytefusion.engines.pytorch.kernels.epilogue import apply_affine, convert
from bytefusion.engines.pytorch.kernels.gpu import GpuSpec
from bytefusion.engines.pytorch.kernels.launch import ceil_divide, launch_kernel
from bytefusion.engines.pytorch.layers import GroupNorm, LayerNorm

_CHANNELS_PER_WARP = 2048  # one warp reduces a row of SDXL without shared memory
_BLOCKS_PER_SM = 4  # enough loads in flight to saturate the memory bus
_BLOCK_CHUNKS = tl.constexpr(32)


def run_layer_norm(x: Tensor, update: Tensor | None, norm: LayerNorm) -> tuple[Tensor, Tensor]:
    """Return `x + update` and its norm."""
    x = x.contiguous()
    row_count, channel_count = x.shape[:-1].numel(), x.shape[-1]
    total = x if update is None else torch.empty_like(x)
    out = torch.empty_like(x, dtype=norm.output_dtype)
    # Blocks are powers of two, so 1280 channels are read as 1024 + 256, with no masked lanes.
    head_length = triton.next_power_of_2(channel_count) // 2
    launch_kernel(
        _layer_norm_kernel,
        (row_count,),
        x,
        None if update is None else update.contiguous(),
        total,
        out,
        norm.weight,
        norm.bias,
        norm.eps,
        CHANNELS=channel_count,
        HEAD=head_length,
        TAIL=triton.next_power_of_2(channel_count - head_length),
        num_warps=triton.next_power_of_2(ceil_divide(channel_count, _CHANNELS_PER_WARP)),
    )
    return total, out


@triton.jit
def _load_and_update(x, update, total, index, mask):
    y = tl.load(x + index, mask, 0.0).to(tl.float32)
    if update is not None:
        y += tl.load(update + index, mask, 0.0).to(tl.float32)
        tl.store(total + index, y, mask)
    return y


@triton.jit
def _layer_norm_kernel(
    x, update, total, out, weight, bias, eps,
    CHANNELS: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * CHANNELS
    head_channel = tl.arange(0, HEAD)
    tail_channel = HEAD + tl.arange(0, TAIL)
    head_index = start + head_channel[None, :]
    tail_index = start + tail_channel[None, :]
    head_mask = (head_channel < CHANNELS)[None, :]
    tail_mask = (tail_channel < CHANNELS)[None, :]
    head = _load_and_update(x, update, total, head_index, head_mask)
    tail = _load_and_update(x, update, total, tail_index, tail_mask)
    mean = ((tl.sum(head, 1) + tl.sum(tail, 1)) * (1.0 / CHANNELS))[:, None]
    head -= mean
    tail = tl.where(tail_mask, tail - mean, 0.0)
    variance = (tl.sum(head * head, 1) + tl.sum(tail * tail, 1)) * (1.0 / CHANNELS)
    inverse_deviation = tl.rsqrt(variance + eps)[:, None]
    head = apply_affine(head * inverse_deviation, weight, bias, head_channel, CHANNELS)
    tail = apply_affine(tail * inverse_deviation, weight, bias, tail_channel, CHANNELS)
    tl.store(out + head_index, convert(head, out.dtype.element_ty), head_mask)
    tl.store(out + tail_index, convert(tail, out.dtype.element_ty), tail_mask)


def run_channel_sums(x: Tensor, skip: Tensor | None, gpu: GpuSpec) -> tuple[Tensor, Tensor]:
    """Return `x` with the channels of `skip` appended, and its partial sums over pixels.

    The sums are (batch, channels, 2, chunks): of the differences from the middle pixel, and of
    their squares. That pixel is near the mean, so the variance suffers no cancellation.
    """
    x = x.contiguous()
    batch_size, pixel_count, x_channels = len(x), x.shape[1:3].numel(), x.shape[3]
    skip_channels = 0 if skip is None else skip.shape[3]
    joined = x if skip is None else x.new_empty((*x.shape[:3], x_channels + skip_channels))
    channel_tiles = sum(ceil_divide(n, BLOCK_CHANNELS.value) for n in (x_channels, skip_channels))
    target_chunks = ceil_divide(_BLOCKS_PER_SM * gpu.sm_count, batch_size * channel_tiles)
    chunk_length = ceil_divide(pixel_count, target_chunks * BLOCK_ROWS.value) * BLOCK_ROWS.value
    chunk_count = ceil_divide(pixel_count, chunk_length)
    sums = x.new_empty((batch_size, joined.shape[3], 2, chunk_count), dtype=torch.float32)
    launch_kernel(
        _channel_sums_kernel,
        (channel_tiles, chunk_count, batch_size),
        x,
        None if skip is None else skip.contiguous(),
        joined,
        sums,
        pixel_count,
        chunk_length,
        x_channels,
        skip_channels,
    )
    return joined, sums


@triton.jit(do_not_specialize=["pixel_count", "chunk_length"])
def _channel_sums_kernel(
    x, skip, joined, sums, pixel_count, chunk_length, x_channels, skip_channels
):
    tile, chunk, image = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    channel_count = x_channels + skip_channels
    source_channels = x_channels
    first_channel = 0
    if skip is not None:
        x_tiles = tl.cdiv(x_channels, BLOCK_CHANNELS)
        if tile >= x_tiles:
            x = skip
            tile -= x_tiles
            source_channels = skip_channels
            first_channel = x_channels
    channel = tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    is_channel = channel < source_channels
    first_row = image * pixel_count
    pivot = tl.load(x + (first_row + pixel_count // 2) * source_channels + channel, is_channel, 0.0)
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    squares = tl.zeros_like(total)
    for start in range(chunk * chunk_length, (chunk + 1) * chunk_length, BLOCK_ROWS):
        pixel = start + tl.arange(0, BLOCK_ROWS)
        mask = (pixel < pixel_count)[:, None] & is_channel[None, :]
        row = (first_row + pixel)[:, None]
        y = tl.load(x + row * source_channels + channel[None, :], mask, 0.0)
        if skip is not None:
            tl.store(joined + row * channel_count + first_channel + channel[None, :], y, mask)
        difference = tl.where(mask, y.to(tl.float32) - pivot.to(tl.float32)[None, :], 0.0)
        total += difference
        squares += difference * difference
    chunk_count = tl.num_programs(1)
    sums += (image * channel_count + first_channel + channel) * 2 * chunk_count + chunk
    tl.store(sums, tl.sum(total, 0), is_channel)
    tl.store(sums + chunk_count, tl.sum(squares, 0), is_channel)


def run_group_statistics(
    x: Tensor, sums: Tensor, shift: Tensor | None, norm: GroupNorm
) -> tuple[Tensor, Tensor]:
    """Return the (batch, channels) gain and bias that take `x` to the norm of `x + shift`.

    `x` and `sums` are from `run_channel_sums`.
    """
    batch_size, channel_count, _, chunk_count = sums.shape
    gain = sums.new_empty((batch_size, channel_count))
    bias = torch.empty_like(gain)
    group_size = channel_count // norm.group_count
    launch_kernel(
        _group_statistics_kernel,
        (norm.group_count, batch_size),
        x,
        sums,
        shift,
        norm.weight,
        norm.bias,
        gain,
        bias,
        0 if shift is None or len(shift) == 1 else shift.stride(0),
        x.shape[1:3].numel(),
        chunk_count,
        group_size,
        norm.eps,
        BLOCK_GROUP=max(triton.next_power_of_2(group_size), 32),
    )
    return gain, bias


@triton.jit(do_not_specialize=["shift_stride", "pixel_count", "chunk_count", "group_size"])
def _group_statistics_kernel(
    x, sums, shift, norm_weight, norm_bias, out_gain, out_bias,
    shift_stride, pixel_count, chunk_count, group_size, eps, BLOCK_GROUP: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(1).to(tl.int64)
    channel_count = tl.num_programs(0) * group_size
    channel = tl.program_id(0) * group_size + tl.arange(0, BLOCK_GROUP)
    in_group = tl.arange(0, BLOCK_GROUP) < group_size
    pivot_row = image * pixel_count + pixel_count // 2
    pivot = tl.load(x + pivot_row * channel_count + channel, in_group, 0.0).to(tl.float32)
    weight = tl.load(norm_weight + channel, in_group, 0.0)
    bias = tl.load(norm_bias + channel, in_group, 0.0)
    shifts = tl.zeros_like(pivot)
    if shift is not None:
        shifts = tl.load(shift + image * shift_stride + channel, in_group, 0.0).to(tl.float32)

    sums += ((image * channel_count + channel) * 2 * chunk_count)[:, None]
    total = tl.zeros((BLOCK_GROUP, _BLOCK_CHUNKS), tl.float32)
    squares = tl.zeros_like(total)
    for start in range(0, chunk_count, _BLOCK_CHUNKS):
        chunk = (start + tl.arange(0, _BLOCK_CHUNKS))[None, :]
        mask = in_group[:, None] & (chunk < chunk_count)
        total += tl.load(sums + chunk, mask, 0.0)
        squares += tl.load(sums + chunk_count + chunk, mask, 0.0)
    difference = tl.sum(total, 1) / pixel_count
    channel_variance = tl.sum(squares, 1) / pixel_count - difference * difference
    channel_mean = pivot + difference + shifts
    mean = tl.sum(channel_mean) / group_size
    deviation = tl.where(in_group, channel_mean - mean, 0.0)
    variance = tl.sum(channel_variance + deviation * deviation) / group_size
    gain = weight * tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    tl.store(out_gain + image * channel_count + channel, gain, in_group)
    tl.store(out_bias + image * channel_count + channel, bias + (shifts - mean) * gain, in_group)
