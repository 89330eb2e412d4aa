"""Elementwise kernels over channels-last tensors."""

import triton
import triton.language as tl
from torch import Tensor

from bytefusion.engines.pytorch.kernels.epilogue import load_vector, store_tile
from bytefusion.engines.pytorch.kernels.launch import ceil_divide, launch_kernel
from bytefusion.engines.pytorch.layers import InputQuantizer, get_output_dtype

BLOCK_ROWS = tl.constexpr(64)
BLOCK_CHANNELS = tl.constexpr(64)  # divides every channel count of SDXL


def _count_tiles(row_count: int, channel_count: int) -> int:
    row_tiles = ceil_divide(row_count, BLOCK_ROWS.value)
    return row_tiles * ceil_divide(channel_count, BLOCK_CHANNELS.value)


@triton.jit
def _get_tile(channel_count):
    """Return this program's row indices and channel indices."""
    channel_tiles = tl.cdiv(channel_count, BLOCK_CHANNELS)
    row = tl.program_id(0) // channel_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return row, tl.program_id(0) % channel_tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)


@triton.jit
def _load_tile(x, row, row_mask, row_length, channel, channel_count):
    index = row.to(tl.int64)[:, None] * row_length + channel[None, :]
    mask = row_mask[:, None] & (channel < channel_count)[None, :]
    return tl.load(x + index, mask, 0.0).to(tl.float32)


def run_affine(
    x: Tensor,
    quantizer: InputQuantizer | None,
    *,
    other: Tensor | None = None,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    """Return `quantizer(silu((x + other) * gain + bias))`; each step is optional.

    `gain` is (batch, channels). `bias` has that shape too, or is (channels,) without a `gain`.
    """
    batch_size, channel_count = len(x), x.shape[-1]
    padding = quantizer.padding if quantizer else 0
    shape = list(x.shape)
    height, width = 1, x.shape[1:-1].numel()
    if padding:
        height, width = x.shape[1:3]
        shape[1:3] = height + 2 * padding, width + 2 * padding
    out = x.new_empty(shape, dtype=get_output_dtype(quantizer, x.dtype))
    launch_kernel(
        _affine_kernel,
        (_count_tiles(out.shape[1:-1].numel(), channel_count), batch_size),
        x.contiguous(),
        None if other is None else other.contiguous(),
        gain,
        bias,
        quantizer.factor if quantizer else None,
        quantizer.offset if quantizer else None,
        out,
        height,
        width,
        channel_count,
        PADDING=padding,
        SILU=silu,
    )
    return out


@triton.jit(do_not_specialize=["height", "width"])
def _affine_kernel(
    x, other, gain, bias, factor, offset, out, height, width, channel_count,
    PADDING: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    pixel, channel = _get_tile(channel_count)
    image = tl.program_id(1)
    padded_width = width + 2 * PADDING
    pixel_count = (height + 2 * PADDING) * padded_width
    if PADDING > 0:
        pixel_y = pixel // padded_width - PADDING
        pixel_x = pixel % padded_width - PADDING
        inside = (pixel_y >= 0) & (pixel_y < height) & (pixel_x >= 0) & (pixel_x < width)
        row = (image * height + pixel_y) * width + pixel_x
    else:
        inside = pixel < pixel_count
        row = image * pixel_count + pixel
    y = _load_tile(x, row, inside, channel_count, channel, channel_count)
    if other is not None:
        y += _load_tile(other, row, inside, channel_count, channel, channel_count)
    if gain is not None:
        y *= load_vector(gain + image * channel_count, channel, channel_count)
        bias += image * channel_count
    if bias is not None:
        y += load_vector(bias, channel, channel_count)
    if SILU:
        y = tl.fdiv(y, 1.0 + tl.exp2(-1.4426950408889634 * y))
    if PADDING > 0:
        y = tl.where(inside[:, None], y, 0.0)
    row = image * pixel_count + pixel
    store_tile(y, out, None, factor, offset, row, pixel < pixel_count, channel, channel_count)


def run_geglu(x: Tensor, quantizer: InputQuantizer | None) -> Tensor:
    """Return `quantizer(value * gelu(gate))`, for the two halves of the channels of `x`."""
    row_count, channel_count = x.shape[:-1].numel(), x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], channel_count), dtype=get_output_dtype(quantizer, x.dtype))
    launch_kernel(
        _geglu_kernel,
        (_count_tiles(row_count, channel_count),),
        x.contiguous(),
        quantizer.factor if quantizer else None,
        quantizer.offset if quantizer else None,
        out,
        row_count,
        channel_count,
    )
    return out


@triton.jit(do_not_specialize=["row_count"])
def _geglu_kernel(x, factor, offset, out, row_count, channel_count):
    row, channel = _get_tile(channel_count)
    row_mask = row < row_count
    value = _load_tile(x, row, row_mask, 2 * channel_count, channel, channel_count)
    gate = _load_tile(x + channel_count, row, row_mask, 2 * channel_count, channel, channel_count)
    y = value * gate * (0.5 + 0.5 * tl.erf(gate * 0.5**0.5))
    store_tile(y, out, None, factor, offset, row, row_mask, channel, channel_count)


def run_interleave(x: Tensor, bias: Tensor | None) -> Tensor:
    """See `TorchOps.interleave`."""
    height, width = 2 * (x.shape[1] - 1), 2 * (x.shape[2] - 1)
    channel_count = x.shape[3] // 4
    out = x.new_empty((len(x), height, width, channel_count))
    grid = (_count_tiles(height * width, channel_count), len(x))
    launch_kernel(_interleave_kernel, grid, x.contiguous(), bias, out, height, width, channel_count)
    return out


@triton.jit(do_not_specialize=["height", "width"])
def _interleave_kernel(x, bias, out, height, width, channel_count):
    pixel, channel = _get_tile(channel_count)
    image = tl.program_id(1)
    inside = pixel < height * width
    pixel_y = pixel // width + 1  # the planes cover one more pixel on each side
    pixel_x = pixel % width + 1
    block = (image * (height // 2 + 1) + pixel_y // 2) * (width // 2 + 1) + pixel_x // 2
    plane = pixel_y % 2 * 2 + pixel_x % 2
    y = _load_tile(x, 4 * block + plane, inside, channel_count, channel, channel_count)
    if bias is not None:  # it is the same for the four planes
        y += load_vector(bias, channel, channel_count)
    row = image * height * width + pixel
    store_tile(y, out, None, None, None, row, inside, channel, channel_count)
