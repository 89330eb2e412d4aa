"""What decides a graph's form. A warm run needs this, and none of the code that writes graphs."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bytefusion.precision import Precision


@dataclass(frozen=True)
class Lowering:
    """What a back end needs of a graph."""

    floats: Precision
    paired_int8: bool = False  # see rounding.to_paired_int8
    linears_as_convolutions: bool = False  # the quantized ones
    unsigned_int8: bool = False  # layers read their inputs 128 steps up, and biases undo that
    integer_operators: bool = False  # in place of Q/DQ, with unsigned_int8; see integer.py
    cut_unet: bool = False  # see parts.py
    float_attention: str | None = None  # why the back end cannot quantize attention
    float_convolutions: str | None = None  # why the backend cannot quantize convolutions
    token_rows: bool = False  # the UNet's transformers take the form in rows.py
    merged_heads: bool = False  # with token_rows: 3-D attention, batch and heads on one axis
    bare_products: bool = False  # 8-bit kernels apply one scale, and nothing else for each channel
    wide_weights: bool = False  # 16-bit ones are stored in FP32, as a LoRA would leave them


@cache
def exporter_version() -> str:
    """Changes with the code that writes graphs, so an upgrade never meets an outdated file."""
    package = Path(__file__).parent
    sources = sorted(package.glob("*.py"))
    models = ["components", "rescale", "weights", "stored", "tensor_names"]
    models += ["lora_factorizations", "lora_file", "lora_keys"]
    sources += [package.parent / "models" / f"{name}.py" for name in models]
    sources += [package.parent / "calibration" / f"{name}.py" for name in ("recipe", "scales")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
