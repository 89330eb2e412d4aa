"""Reads the kernels of TensorRT's inspector, and of the builder's log, which has the same facts."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from bytefusion.engines.kernels import products_by_module
from bytefusion.engines.nodes import QUANTIZERS, Nodes
from bytefusion.engines.protocol import PRODUCTS, Kernel, Work
from bytefusion.precision import Precision

# These are bookkeeping between streams and shapes, and launch nothing.
BOOKKEEPING = "signal|wait|reshape|shape_call|NoOp|Constant"
# Version 10 describes a type in words, such as "Channel major FP16 format where channel % 8 == 0".
_TYPES = {
    Precision.INT8: "Int8|INT8",
    Precision.FP8: "FP8",
    Precision.BF16: "BFloat16|BF16",
    Precision.FP16: "Half|FP16",
    Precision.FP32: "Float|FP32",
}
_MATRIX = re.compile("gemm|conv|correlation|matrixmultiply", re.IGNORECASE)
_FUSED_ATTENTION = re.compile(r"(^|_)f?mha(_|$)")
# A generated kernel is named after its steps, in four letters each: __myl_TranReshMove_myl0_60.
_STEPS = re.compile(r"^__myl_([A-Za-z]+)")
_MOVES = {"Cast", "Conc", "Move", "Repl", "Resh", "Slic", "Tran"}
_SCALING = _MOVES | {"Add", "Div", "Max", "Min", "Mul", "Roun"}
_LINE = re.compile(r"Name: (.*?), LayerType: (\w+), Inputs: (.*?)(?:Constants|Outputs): ")


def from_log(lines: Iterable[str]) -> list[Kernel]:
    kernels = []
    for line in lines:
        if head := _LINE.match(line):
            name, kind, inputs = head.groups()
            tactic = line.partition("TacticName: ")[2].partition(",")[0]
            types = re.findall(r"Datatype: ([^,}]*)", inputs)
            kernels.append(_kernel(name, kind, types, tactic, line.partition("Metadata: ")[2]))
    return _with_small_products(kernels)


def from_inspector(text: str) -> list[Kernel]:
    return _with_small_products(
        [
            _kernel(
                layer["Name"],
                layer["LayerType"],
                [
                    x.get("Datatype") or x.get("Format/Datatype", "")
                    for x in layer.get("Inputs", ())
                ],
                layer.get("TacticName", ""),
                layer.get("Metadata", ""),
            )
            for layer in json.loads(text)["Layers"]
            if not re.match(BOOKKEEPING, layer["LayerType"])
        ]
    )


def _with_small_products(kernels: list[tuple[Kernel, Nodes]]) -> list[Kernel]:
    """A product too small for a kernel of its own is written out inside an elementwise one."""
    known = products_by_module(kernel for kernel, _ in kernels).keys()
    listed = []
    for kernel, nodes in kernels:
        own = tuple(m for m in nodes.modules(Work.MATRIX) if m not in known and nodes.multiply)
        listed.append(replace(kernel, work=Work.MATRIX, modules=own) if own else kernel)
    return listed


def _kernel(
    name: str, kind: str, types: Sequence[str], tactic: str, metadata: str
) -> tuple[Kernel, Nodes]:
    nodes = Nodes(re.findall(r"\[ONNX Layer: ([^\]]*)\]", metadata) or re.split(r" ?\+ ?", name))
    generated = _STEPS.match(name)
    steps = set(re.findall("[A-Z][a-z]*", generated[1])) if generated else set()
    if _FUSED_ATTENTION.search(name) or _FUSED_ATTENTION.search(tactic):
        work = Work.ATTENTION
    elif _MATRIX.search(kind) or steps & {"Fc", "Corr"} or (nodes.multiply and "fusion" in kind):
        work = Work.MATRIX
    elif types and (kind in ("Reformat", "Shuffle") or (steps and steps <= _SCALING)):
        moves = Work.REFORMAT if steps <= _MOVES else Work.OTHER
        work = moves if QUANTIZERS.isdisjoint(nodes.operators) else Work.QUANTIZE
    else:
        work = Work.OTHER
    inputs = " ".join(types)
    # The narrowest, as a residual or a scale may come in beside the operands.
    precision = next((p for p, words in _TYPES.items() if re.search(words, inputs)), None)
    tactic = "" if tactic.endswith("STUB") else re.sub("_0x[0-9a-f]+$", "", tactic)
    operator = kind if work in PRODUCTS else nodes.operator(generated[1] if generated else kind)
    return Kernel(name, work, nodes.modules(work), operator, precision, tactic or kind), nodes
