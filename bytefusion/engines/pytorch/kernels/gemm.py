"""8-bit linears and convolutions, with GEGLU, a residual and quantization in the epilogue.

PyTorch has no 8-bit convolution on a GPU, and its INT8 matmul leaves 32-bit sums in memory.
"""

# Triton reads the annotations of its kernels, so they cannot be postponed.
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bytefusion.engines.pytorch.kernels.epilogue import dequantize, quantize, store_tile
from bytefusion.engines.pytorch.kernels.gpu import GpuSpec
from bytefusion.engines.pytorch.kernels.launch import ceil_divide, launch_kernel
from bytefusion.engines.pytorch.layers import InputQuantizer, Layer, get_output_dtype

TMA_ALIGNMENT = 16  # bytes, of each row's address
BLOCK_K = tl.constexpr(128)


class Tile(NamedTuple):
    rows: int  # tokens or pixels
    columns: int  # rows of the weight, so twice the outputs with GEGLU
    warps: int
    stages: int
    blocks_per_sm: int = 0  # 0 launches a block for each tile; otherwise the grid is persistent


def select_tma_tile(
    row_count: int, column_count: int, layer: Layer, gated: bool, gpu: GpuSpec
) -> Tile:
    """Return the largest tile that still gives every SM a block."""
    if gated:  # two resident blocks, so that one's long epilogue overlaps the other's matmul
        return Tile(128, 128, 4, 3, 2)
    is_large = ceil_divide(row_count, 128) * ceil_divide(column_count, 128) >= gpu.sm_count
    if layer.is_linear:
        return Tile(128, 128, 4, 3) if is_large else Tile(64, 128, 4, 3)
    return Tile(128, 128 if is_large else 64, 4, 3)


def select_pointer_tile(row_count: int, column_count: int, gpu: GpuSpec) -> Tile:
    if ceil_divide(row_count, 128) * ceil_divide(column_count, 128) >= gpu.sm_count:
        return Tile(128, 128, 8, 3)
    return Tile(64, 128, 4, 3)


def run_gemm(
    layer: Layer,
    x: Tensor,
    gpu: GpuSpec,
    *,
    gated: bool = False,
    residual: Tensor | None = None,
    quantizer: InputQuantizer | None = None,
) -> Tensor:
    """Return `quantizer(layer(x) + residual)`, with GEGLU after the layer if `gated`.

    `x` has been through `layer.quantizer`, so a convolution's input is padded already.
    """
    column_count = len(layer.weight) // 2 if gated else len(layer.weight)
    shape = x.shape[:-1]
    if not layer.is_linear:
        size = layer.weight.shape[1]
        shape = torch.Size([len(x), *((n - size) // layer.stride + 1 for n in x.shape[1:3])])
    out = x.new_empty((*shape, column_count), dtype=get_output_dtype(quantizer, layer.output_dtype))
    epilogue = {
        "residual": None if residual is None else residual.contiguous(),
        "scale": layer.scale,
        "bias": layer.bias,
        "factor": quantizer.factor if quantizer else None,
        "offset": quantizer.offset if quantizer else None,
        "GATED": gated,
    }
    aligned = x.shape[-1] % TMA_ALIGNMENT == 0 and column_count % TMA_ALIGNMENT == 0
    if gpu.runs_tma_kernels and aligned and layer.stride == 1:
        _launch_tma_gemm(layer, x.contiguous(), out, epilogue, gpu)
    else:
        _launch_pointer_gemm(layer, x.contiguous(), out, epilogue, gpu)
    return out


def _get_geometry(layer: Layer, x: Tensor, out: Tensor) -> dict[str, int]:
    """Return the kernel arguments that relate input and output pixels."""
    if layer.is_linear:
        return {"height": 0, "width": 0, "in_height": 0, "in_width": 0, "SIZE": 1}
    return {
        "height": out.shape[1],
        "width": out.shape[2],
        "in_height": x.shape[1],
        "in_width": x.shape[2],
        "SIZE": layer.weight.shape[1],
    }


def _launch_pointer_gemm(
    layer: Layer, x: Tensor, out: Tensor, epilogue: dict[str, Any], gpu: GpuSpec
) -> None:
    row_count = out.shape[:-1].numel()
    tile = select_pointer_tile(row_count, len(layer.weight), gpu)
    tile_count = ceil_divide(row_count, tile.rows) * ceil_divide(len(layer.weight), tile.columns)
    launch_kernel(
        _pointer_gemm_kernel,
        (tile_count,),
        x,
        layer.weight,
        out,
        row_count=row_count,
        column_count=out.shape[-1],
        channel_count=x.shape[-1],
        stride=layer.stride,
        **epilogue,
        **_get_geometry(layer, x, out),
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["row_count", "height", "width", "in_height", "in_width", "stride"])
def _pointer_gemm_kernel(
    x, weight, out, residual, scale, bias, factor, offset,
    row_count, column_count, channel_count, height, width, in_height, in_width, stride,
    SIZE: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """For every GPU, stride and channel count. `SIZE` is the kernel size, and 1 for a linear."""
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    column_tiles = tl.cdiv(column_count, OUTPUTS)
    row = tl.program_id(0) // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    first_column = tl.program_id(0) % column_tiles * OUTPUTS
    lane = tl.arange(0, BLOCK_N)
    weight_row = tl.minimum(first_column + lane % OUTPUTS, column_count - 1)
    weight_row += lane // OUTPUTS * column_count  # the gates follow the values
    pixel = tl.minimum(row, row_count - 1)
    if SIZE > 1:  # the first pixel of the window
        line = pixel // (height * width) * in_height + pixel // width % height * stride
        pixel = line * in_width + pixel % width * stride
    tap_length = SIZE * channel_count  # a row of the window is contiguous
    x += pixel.to(tl.int64)[:, None] * channel_count
    weight += weight_row[None, :] * (SIZE * tap_length)

    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    steps_per_tap = tl.cdiv(tap_length, BLOCK_K)
    for step in range(SIZE * steps_per_tap):
        tap = step // steps_per_tap if SIZE > 1 else 0
        k = (step - tap * steps_per_tap) * BLOCK_K + tl.arange(0, BLOCK_K)
        in_tap = k < tap_length
        inputs = tl.load(x + (tap * in_width * channel_count + k)[None, :], in_tap[None, :], 0.0)
        weights = tl.load(weight + (tap * tap_length + k)[:, None], in_tap[:, None], 0.0)
        accumulator = tl.dot(inputs, weights, accumulator, out_dtype=SUM)

    column = first_column + tl.arange(0, OUTPUTS)
    y = dequantize(accumulator, scale, bias, column, column_count, GATED)
    store_tile(y, out, residual, factor, offset, row, row < row_count, column, column_count)


def _launch_tma_gemm(
    layer: Layer, x: Tensor, out: Tensor, epilogue: dict[str, Any], gpu: GpuSpec
) -> None:
    """A convolution is computed at every pixel of the flattened, padded input.

    Windows that wrap around an edge are not stored. So one tile shape serves every image size.
    """
    geometry = _get_geometry(layer, x, out)
    size, channel_count, column_count = geometry["SIZE"], x.shape[-1], out.shape[-1]
    window_count = x.shape[:-1].numel() - (size - 1)
    row_count = window_count - (size - 1) * geometry["in_width"]
    gated = bool(epilogue["GATED"])
    tile = select_tma_tile(row_count, column_count, layer, gated, gpu)
    # Overlapping rows, so that each row of the descriptor is a whole row of a window.
    windows = TensorDescriptor(
        x, [window_count, size * channel_count], [channel_count, 1], [tile.rows, BLOCK_K.value]
    )
    if gated:
        block = [2, tile.columns // 2, BLOCK_K.value]
        weights = TensorDescriptor.from_tensor(layer.weight.view(2, column_count, -1), block)
    else:
        block = [tile.columns, BLOCK_K.value]
        weights = TensorDescriptor.from_tensor(layer.weight.flatten(1), block)
    if layer.is_linear:  # its output rows are consecutive, so TMA can store them
        block = [tile.rows, tile.columns // 2 if gated else tile.columns]
        out = TensorDescriptor.from_tensor(out.view(-1, column_count), block)
        if (residual := epilogue["residual"]) is not None:
            epilogue["residual"] = TensorDescriptor.from_tensor(
                residual.view(-1, column_count), block
            )
    tile_count = ceil_divide(row_count, tile.rows) * ceil_divide(len(layer.weight), tile.columns)
    launch_kernel(
        _tma_gemm_kernel,
        (min(tile.blocks_per_sm * gpu.sm_count, tile_count) or tile_count,),
        windows,
        weights,
        out,
        tile_count=tile_count,
        row_count=row_count,
        column_count=column_count,
        tap_length=size * channel_count,
        **epilogue,
        **geometry,
        PERSISTENT=tile.blocks_per_sm > 0,
        LINEAR=layer.is_linear,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(
    do_not_specialize=["tile_count", "row_count", "height", "width", "in_height", "in_width"]
)
def _tma_gemm_kernel(
    x, weight, out, residual, scale, bias, factor, offset,
    tile_count, row_count, column_count, tap_length, height, width, in_height, in_width,
    SIZE: tl.constexpr, GATED: tl.constexpr, PERSISTENT: tl.constexpr, LINEAR: tl.constexpr,
):  # fmt: skip
    if PERSISTENT:
        for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
            _compute_tma_tile(
                tile, x, weight, out, residual, scale, bias, factor, offset, row_count,
                column_count, tap_length, height, width, in_height, in_width, SIZE, GATED, LINEAR,
            )  # fmt: skip
    else:  # outside a loop the epilogue reuses the pipeline's shared memory
        _compute_tma_tile(
            tl.program_id(0), x, weight, out, residual, scale, bias, factor, offset, row_count,
            column_count, tap_length, height, width, in_height, in_width, SIZE, GATED, LINEAR,
        )  # fmt: skip


@triton.jit
def _compute_tma_tile(
    tile, x, weight, out, residual, scale, bias, factor, offset, row_count,
    column_count, tap_length, height, width, in_height, in_width,
    SIZE: tl.constexpr, GATED: tl.constexpr, LINEAR: tl.constexpr,
):  # fmt: skip
    BLOCK_M: tl.constexpr = x.block_shape[0]
    OUTPUTS: tl.constexpr = weight.block_shape[1] if GATED else weight.block_shape[0]
    BLOCK_N: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    SUM: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    column_tiles = tl.cdiv(column_count, OUTPUTS)
    first_row = tile // column_tiles * BLOCK_M
    first_column = tile % column_tiles * OUTPUTS

    # A convolution has the weights as its left operand. The other order spills registers.
    accumulator = tl.zeros((BLOCK_M, BLOCK_N) if LINEAR else (BLOCK_N, BLOCK_M), SUM)
    steps_per_tap = tl.cdiv(tap_length, BLOCK_K)
    for step in range(SIZE * steps_per_tap):
        tap = step // steps_per_tap if SIZE > 1 else 0
        k = (step - tap * steps_per_tap) * BLOCK_K
        inputs = x.load([first_row + tap * in_width, k])  # zeros past the end of the tap
        if GATED:
            weights = weight.load([0, first_column, k]).reshape(BLOCK_N, BLOCK_K)
        else:
            weights = weight.load([first_column, tap * tap_length + k])
        if LINEAR:
            accumulator = tl.dot(inputs, weights.T, accumulator, out_dtype=SUM)
        else:
            accumulator = tl.dot(weights, inputs.T, accumulator, out_dtype=SUM)
    if not LINEAR:
        accumulator = accumulator.T

    column = first_column + tl.arange(0, OUTPUTS)
    y = dequantize(accumulator, scale, bias, column, column_count, GATED)
    if LINEAR:
        if residual is not None:
            y += residual.load([first_row, first_column]).to(tl.float32)
        y = quantize(y, factor, offset, column, column_count, out.dtype)
        out.store([first_row, first_column], y)
    else:
        row = first_row + tl.arange(0, BLOCK_M)
        row_mask = row < row_count
        if SIZE > 1:
            line = row // in_width
            image = line // in_height
            pixel_x = row - line * in_width
            pixel_y = line - image * in_height
            row_mask &= (pixel_x < width) & (pixel_y < height)
            row = (image * height + pixel_y) * width + pixel_x
        store_tile(y, out, residual, factor, offset, row, row_mask, column, column_count)
