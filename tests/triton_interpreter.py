"""Corrects the FP8 and BF16 arithmetic of Triton's interpreter, which differs from a GPU's."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

TORCH_DTYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.int8: torch.int8,
}


def to_float_tensor(array, dtype):
    return torch.from_numpy(np.array(array)).view(TORCH_DTYPES[dtype]).float()


def convert_float(array, source_dtype, target_dtype, _rounding_mode):
    """Round to nearest even, and saturate FP8."""
    values = to_float_tensor(array, source_dtype)
    if target_dtype == tl.float8e4nv:
        values = values.clamp(-448, 448)
    return values.to(TORCH_DTYPES[target_dtype]).view(torch.uint8).numpy()


def create_dot(_builder, a, b, accumulator, *_options):
    left, right = (to_float_tensor(x.data, x.dtype.scalar).double() for x in (a, b))
    result = (left @ right).numpy().astype(accumulator.data.dtype) + accumulator.data
    return interpreter.TensorHandle(result, accumulator.dtype.scalar)


def patch_interpreter(monkeypatch):
    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)
