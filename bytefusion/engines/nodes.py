"""What a kernel does, from the names of the ONNX nodes that it was made from."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from bytefusion.engines.protocol import PRODUCTS, Work

MATRIX_OPERATORS = frozenset({"Conv", "MatMul", "MatMulInteger", "Gemm"})
QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
MOVES = frozenset(
    {"Cast", "Concat", "DepthToSpace", "Identity", "Pad", "Reshape", "Slice", "Split", "Transpose"}
)
# A compiler lists a product's node again for each kernel that applies its scale or its bias.
_SLIGHT = MATRIX_OPERATORS | QUANTIZERS | MOVES | {"Add", "Mul", "Shape"}
_NAME = re.compile(r"([\w.]+)/([A-Za-z]+)")


def output_sources(path: Path) -> dict[str, str]:
    """The value behind each output of an ONNX file. Compilers name its kernel after the output."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    copies = {n.output[0]: n.input[0] for n in graph.node if n.op_type in ("Cast", "Identity")}
    sources = {output.name: copies.get(output.name, output.name) for output in graph.output}
    return {name: copies.get(source, source) for name, source in sources.items()}


class Nodes:
    def __init__(self, names: Iterable[str]) -> None:
        """Names other than `<module path>/<operator>` are the compiler's own, and are left out."""
        parts = (part for name in names for part in name.split("+"))  # of a stacked product
        self._nodes = [(match[1], match[2]) for part in parts if (match := _NAME.match(part))]
        self.operators = [operator for _, operator in self._nodes]

    def modules(self, work: Work) -> tuple[str, ...]:
        """A fused bias or quantizer does not make a matrix kernel that layer's."""
        products = [node for node in self._nodes if node[1] in MATRIX_OPERATORS]
        # A compiler may name a linear after its bias, which then comes first.
        named = (products or self._nodes[:1]) if work in PRODUCTS else self._nodes
        return tuple(dict.fromkeys(module for module, _ in named))

    def operator(self, otherwise: str) -> str:
        """The one that a kernel with no product most likely spends its time on."""
        heavy = (operator for operator in self.operators if operator not in _SLIGHT)
        return next(heavy, otherwise)

    @property
    def multiply(self) -> bool:
        return not MATRIX_OPERATORS.isdisjoint(self.operators)

    @property
    def quantize(self) -> bool:
        """Whether they only go to or from 8 bits, with the scaling that this needs."""
        return not QUANTIZERS.isdisjoint(self.operators) and _SLIGHT.issuperset(self.operators)
