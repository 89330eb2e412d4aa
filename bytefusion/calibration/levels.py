"""Which layers each level quantizes, and the attention rule."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from bytefusion.precision import Precision

CONVOLUTION_LEVEL = 1
# The first pattern that matches a module's name gives the lowest level that quantizes it.
_LEVEL_BY_NAME: tuple[tuple[str, float | None], ...] = (
    (r"^(time|add)_embedding\.|(^|\.)(time_emb_proj|conv_in|conv_out|conv_shortcut)$", None),
    (r"\.conv[12]?$", CONVOLUTION_LEVEL),
    (r"\.ff\.net\.", 2),
    (r"\.to_[qkv]$", 2.5),
    (r"\.(to_out\.0|proj_in|proj_out)$", 3),
    (r"\.attn[12]$", 4),
)
INT8_FUSED_TOKENS = 512


def level_of(name: str) -> float | None:
    """None for a layer that is float at every level."""
    return next((level for pattern, level in _LEVEL_BY_NAME if re.search(pattern, name)), None)


def matrix_layers(model: nn.Module) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}


def attention_obstacle(
    precision: Precision, head_size: int, tokens: int, limit: int | None
) -> str | None:
    """Why TensorRT would not fuse this attention in 8 bits, which would make it slower than float.

    `tokens` is the longer of the query and key sequences.
    """
    if precision is Precision.INT8:
        limit = INT8_FUSED_TOKENS if limit is None else limit
        head_fuses = head_size in (16, 32, 64)
    else:
        head_fuses = 32 <= head_size <= 256 and head_size % 16 == 0
    if not head_fuses:
        return f"{precision.name} attention does not fuse with heads of {head_size}"
    if limit is not None and tokens > limit:
        return f"{tokens} tokens is past --mha-max-seq-len {limit}"
    if precision is Precision.FP8 and tokens < 32:
        return f"FP8 attention does not fuse below 32 tokens, and this has {tokens}"
    return None
