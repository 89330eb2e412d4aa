"""Reads ONNX Runtime's optimized graph, and its profile."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto

from bytefusion.engines.nodes import MATRIX_OPERATORS, MOVES, QUANTIZERS, Nodes, output_sources
from bytefusion.engines.protocol import PRODUCTS, Call, Kernel, Listing, Work
from bytefusion.precision import Precision

_INTEGER = {"MatMulInteger", "MatMulIntegerToFloat", "QLinearConv", "QLinearMatMul", "QGemm"}
_MATRIX = MATRIX_OPERATORS | _INTEGER | {"FusedConv", "FusedGemm", "FusedMatMul", "NhwcConv"}
_MOVES = MOVES | {"MemcpyFromHost", "MemcpyToHost", "ReorderInput", "ReorderOutput"}
_FLOATS: dict[int, Precision] = {
    TensorProto.FLOAT: Precision.FP32,
    TensorProto.FLOAT16: Precision.FP16,
    TensorProto.BFLOAT16: Precision.BF16,
}


def listing_of(optimized: Path, source: Path) -> Listing:
    graph = onnx.load(optimized, load_external_data=False).graph
    written = onnx.load(source, load_external_data=False).graph.node
    scopes = {node.name.partition("/")[0] for node in written}
    results = output_sources(source)
    scaled = Nodes(n.name for n in written if n.op_type in QUANTIZERS | _INTEGER)
    quantized = set(scaled.modules(Work.QUANTIZE))

    def origin(name: str) -> str:
        """Its optimizers name a node after its output, and put words of their own in front."""
        name = results.get(name.removesuffix("_nchwc"), name)
        while "_" in (scope := name.partition("/")[0]) and scope not in scopes:
            name = name.partition("_")[2]
        return name

    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    types |= {value.name: value.type.tensor_type.elem_type for value in graph.input}
    kernels = []
    for node in graph.node:
        types |= dict.fromkeys(node.output, _output_type(node, types))
        if (operator := node.op_type) == "Reshape":
            continue
        work, precision = _work(operator), None
        if work in PRODUCTS:
            precision = Precision.INT8 if operator in _INTEGER else _FLOATS[types[node.input[0]]]
        names = map(origin, [node.name, *node.output, *node.input])
        modules = Nodes(names).modules(Work.OTHER)[:1]
        if operator in ("Add", "Cast", "Mul") and quantized.intersection(modules):
            work = Work.QUANTIZE
        kernels.append(Kernel(node.name, work, modules, operator, precision, operator))
    weights = sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in graph.initializer
    )
    return Listing(kernels, weights)


def calls_of(profile: Path, kernels: Sequence[Kernel]) -> list[Call]:
    known = {kernel.name: kernel for kernel in kernels}
    calls: list[Call] = []
    call: list[tuple[Kernel, float]] = []
    for event in json.loads(profile.read_bytes()):
        if event["name"] == "model_run":  # which is written once its kernels have ended
            calls.append(call)
            call = []
        elif (name := event["name"].removesuffix("_kernel_time")) != event["name"]:
            operator = event["args"]["op_name"]
            kernel = known.get(name) or Kernel(name, _work(operator), (), operator)
            call.append((kernel, event["dur"] / 1000))
    return calls


def _work(operator: str) -> Work:
    if operator in _MATRIX:
        return Work.MATRIX
    if operator.endswith("Attention"):
        return Work.ATTENTION
    if operator in QUANTIZERS:
        return Work.QUANTIZE
    return Work.REFORMAT if operator in _MOVES else Work.OTHER


def _output_type(node: NodeProto, types: dict[str, int]) -> int:
    """The optimized graph is saved with no types. Only the floats among them matter here."""
    if node.op_type == "Cast":
        return int(onnx.helper.get_node_attr_value(node, "to"))
    known = (types[name] for name in node.input if types.get(name) in _FLOATS)
    return next(known, TensorProto.UNDEFINED)
