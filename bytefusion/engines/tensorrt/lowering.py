"""The form of graph that TensorRT's compiler does best with."""

from __future__ import annotations

from dataclasses import replace

from bytefusion.graphs.lowering import Lowering
from bytefusion.precision import Precision


def lowering_for(floats: Precision, precision: Precision) -> Lowering:
    """Return TensorRT-RTX's lowering, which was chosen by the kernels that its builder lists."""
    return Lowering(floats, cut_unet=True, token_rows=True, merged_heads=True, bare_products=True)


def get_classic_lowering(floats: Precision, precision: Precision) -> Lowering:
    """Return the lowering for TensorRT 10 and 11, whose manual shows only 4-D attention fusing."""
    return replace(lowering_for(floats, precision), merged_heads=False)
