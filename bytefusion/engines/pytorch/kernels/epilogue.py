"""The Triton functions with which every kernel finishes a tile."""

import triton
import triton.language as tl

# Adding 1.5 * 2**23 rounds to the nearest even integer, and leaves it in the mantissa's low bits.
_ROUNDING_OFFSET = tl.constexpr(12582912.0)


@triton.jit
def convert(y, dtype: tl.constexpr):
    """Round the FP32 `y` to `dtype`. The conversion to FP8 saturates in hardware."""
    if dtype == tl.int8:
        y = (tl.clamp(y, -128.0, 127.0) + _ROUNDING_OFFSET).to(tl.int32, bitcast=True)
    return y.to(dtype)


@triton.jit
def load_vector(vector, column, column_count):
    """Return `vector[column]` as an FP32 row."""
    return tl.load(vector + column, column < column_count, 0.0).to(tl.float32)[None, :]


@triton.jit
def apply_affine(y, scale, bias, column, column_count):
    scales = load_vector(scale, column, column_count)
    return y.to(tl.float32) * scales + load_vector(bias, column, column_count)


@triton.jit
def quantize(y, factor, offset, column, column_count, dtype: tl.constexpr):
    """Apply the next layer's quantizer, unless `factor` is None, and round to `dtype`."""
    if factor is not None:
        y = apply_affine(y, factor, offset, column, column_count)
    return convert(y, dtype)


@triton.jit
def dequantize(accumulator, scale, bias, column, column_count, GATED: tl.constexpr):
    """Return a GEMM's FP32 outputs. With `GATED`, GEGLU of the accumulator's two halves."""
    if GATED:
        halves = accumulator.reshape(accumulator.shape[0], 2, accumulator.shape[1] // 2)
        value, gate = tl.split(halves.permute(0, 2, 1))
        gate = apply_affine(gate, scale + column_count, bias + column_count, column, column_count)
        # GELU's tanh approximation, written as a sigmoid. It is within 5e-4 of the exact function.
        gate = tl.fdiv(gate, 1.0 + tl.exp2(gate * (-2.3022081981 - 0.1029432397 * gate * gate)))
        y = apply_affine(value, scale, bias, column, column_count) * gate
    else:
        y = apply_affine(accumulator, scale, bias, column, column_count)
    return y


@triton.jit
def store_tile(y, out, residual, factor, offset, row, row_mask, column, column_count):
    """Write `quantize(y + residual)` to the rows `row` of the (rows, column_count) `out`."""
    index = row.to(tl.int64)[:, None] * column_count + column[None, :]
    mask = row_mask[:, None] & (column < column_count)[None, :]
    if residual is not None:
        y += tl.load(residual + index, mask, 0.0).to(tl.float32)
    y = quantize(y, factor, offset, column, column_count, out.dtype.element_ty)
    tl.store(out + index, y, mask)
