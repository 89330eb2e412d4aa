"""Reads OpenVINO's runtime graph."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from bytefusion.engines.nodes import MOVES, Nodes, output_sources
from bytefusion.engines.protocol import PRODUCTS, Kernel, Listing, Work
from bytefusion.precision import Precision

_MATRIX = ("Convolution", "FullyConnected", "MatMul")
_MOVES = MOVES | {"Concatenation", "Convert", "Reorder", "StridedSlice"}
_NO_WORK = ("Const", "Input", "Output", "Reshape")
_PRECISIONS = {
    "f32": Precision.FP32,
    "f16": Precision.FP16,
    "bf16": Precision.BF16,
    "i8": Precision.INT8,
    "u8": Precision.INT8,
    "f8e4m3": Precision.FP8,
}


def listing_of(compiled: Any, source: Path) -> Listing:
    """Only a freshly compiled model will do: an imported one has lost what its kernels fused."""
    kernels, constants, weights = {}, set(), 0
    results = output_sources(source)
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = {key: value.astype(str) for key, value in node.get_rt_info().items()}
        kind, sources = facts["layerType"], [x.get_node() for x in node.input_values()]
        constant = kind != "Input" and all(x.get_instance_id() in constants for x in sources)
        if constant:
            constants.add(node.get_instance_id())
        if kind == "Const":
            weights += node.output(0).get_tensor().size
        # A reorder with no primitive of its own only renames its input's axes.
        if kind not in _NO_WORK and not facts["primitiveType"].startswith("reorder_"):
            fused = facts["originalLayersNames"].split(",")
            names = [results.get(name.partition("/")[0], name) for name in fused]
            # Not runtimePrecision, which is the weights' where they are stored narrower.
            facts["reads"] = node.input(0).get_element_type().get_type_name()
            kernel = _kernel(node.get_friendly_name(), names, facts, constant)
            kernels[int(facts["execOrder"])] = kernel
    return Listing([kernels[order] for order in sorted(kernels)], weights)


def unlisted(name: str, kind: str) -> Kernel:
    """One that is no work in a static engine, but takes time in a dynamic one."""
    return Kernel(name, Work.REFORMAT if kind in _MOVES else Work.OTHER, (), kind)


def _kernel(name: str, names: list[str], facts: dict[str, str], constant: bool) -> Kernel:
    kind, primitive = facts["layerType"], facts["primitiveType"]
    nodes, types = Nodes(names), facts["reads"] + facts["outputPrecisions"]
    products = sum(bool(re.search(r"/MatMul(_\d+)?$", own)) for own in set(names))
    if constant:
        work = Work.SETUP
    elif kind in _MATRIX:
        work = Work.MATRIX
    elif kind == "ScaledDotProductAttention" or (products > 1 and "Softmax" in nodes.operators):
        work = Work.ATTENTION
    elif kind == "FakeQuantize" or nodes.quantize or (kind == "Convert" and "f8" in types):
        work = Work.QUANTIZE
    else:
        work = Work.REFORMAT if kind in _MOVES else Work.OTHER
    multiplies = work in PRODUCTS
    return Kernel(
        name,
        work,
        nodes.modules(work),
        kind if multiplies else nodes.operator(kind),
        _PRECISIONS.get(facts["reads"]) if multiplies else None,
        primitive,
        reference="ref" in primitive.split("_"),
    )
