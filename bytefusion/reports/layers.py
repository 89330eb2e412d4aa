"""What `inspect` found: each layer as it was asked for, and as it was compiled."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bytefusion.groups import grouped
from bytefusion.precision import Precision
from bytefusion.reports.table import megabytes, table

ATTENTION = "attention"
LAYER_KINDS = ("convolution", "feed-forward", "Q, K, V", "other linear", ATTENTION)


def block_of(module: str) -> str:
    block = re.match(r"(decoder\.)?((down|up)_blocks\.\d+|mid_block)|.*layers\.\d+", module)
    return block[0] if block else "outside the blocks"


@dataclass(frozen=True)
class Attention:
    queries: int
    keys: int
    head_size: int
    fused: bool

    @property
    def tokens(self) -> int:
        return max(self.queries, self.keys)


@dataclass(frozen=True)
class Layer:
    """A convolution, a linear or an attention."""

    name: str
    kind: str
    products: int  # multiplications in one call
    asked: Precision
    compiled: Precision | None  # None if no kernel names it
    kernel: str
    reference: bool  # that kernel is its library's slow fallback
    reason: str  # for whatever is not as the configuration's name suggests
    attention: Attention | None

    @property
    def precisions(self) -> tuple[str, str]:
        return self.asked.name, self.compiled.name if self.compiled else "unknown"


@dataclass(frozen=True)
class Finding:
    cause: str  # fallback, reference, attention, overhead, outlier, dynamic, first_call or slower
    text: str
    action: str
    fix: str  # the command that does it


def by_fix(findings: Iterable[Finding]) -> dict[tuple[str, str], list[Finding]]:
    return grouped(findings, lambda finding: (finding.action, finding.fix))


def verdict(findings: Sequence[Finding], otherwise: str) -> str:
    lines = []
    for (action, fix), faults in by_fix(findings).items():
        for fault in faults:
            lines += textwrap.wrap(
                f"- {fault.text}", 100, subsequent_indent="  ", break_on_hyphens=False
            )
        lines += [f"  {action}:", f"    {fix}"]
    return "\n".join(["Verdict", *(lines or [otherwise])])


@dataclass(frozen=True)
class Compiled:
    """One component's engine."""

    name: str
    label: str
    precision: Precision
    layers: Sequence[Layer]
    kernels: Mapping[str, int]  # by what they do
    weight_bytes: int  # 0 where the back end gives no figure
    scratch_bytes: int

    def share(self, layers: Iterable[Layer]) -> float:
        """Of the component's arithmetic."""
        return sum(x.products for x in layers) / sum(x.products for x in self.layers)

    def summary(self) -> list[str]:
        fused = [layer.attention.fused for layer in self.layers if layer.attention]
        sizes = self.weight_bytes, self.scratch_bytes
        return [
            self.label,
            self.precision.name,
            *(str(n) for n in (sum(self.kernels.values()), self.kernels.get("reformat", 0))),
            str(self.kernels.get("quantize", 0)),
            *self._eight_bit(self.layers),
            f"{sum(fused)} of {len(fused)}",
            *(megabytes(size) if size else "not given" for size in sizes),
        ]

    def by_kind(self) -> str:
        rows = [["Kind", "Layers", "Arithmetic", "Asked", "Compiled", "Kernel", "Why"]]
        ordered = sorted(self.layers, key=lambda x: (LAYER_KINDS.index(x.kind), bool(x.reason)))
        groups = grouped(ordered, lambda x: (x.kind, *x.precisions, x.reason))
        for (kind, asked, compiled, reason), layers in groups.items():
            (kernel, _), *others = Counter(layer.kernel for layer in layers).most_common()
            kernel += f" and {len(others)} more" if others else ""
            size = str(len(layers)), f"{self.share(layers):.1%}"
            rows.append([kind, *size, asked, compiled, kernel, reason])
        return table(rows, "<>><<<<")

    def by_block(self) -> str:
        rows = [["Block", "Layers", "Arithmetic", "8-bit asked", "Compiled"]]
        for block, layers in grouped(self.layers, lambda x: block_of(x.name)).items():
            size = str(len(layers)), f"{self.share(layers):.1%}"
            rows.append([block, *size, *self._eight_bit(layers)])
        return table(rows, "<>>>>")

    def by_length(self) -> str:
        rows = [["Attentions", "Queries", "Keys", "Head", "Asked", "Compiled", "Fused"]]
        for (own, precisions), n in Counter(
            (x.attention, x.precisions) for x in self.layers
        ).items():
            if own:
                sizes = map(str, (n, own.queries, own.keys, own.head_size))
                rows.append([*sizes, *precisions, "yes" if own.fused else "no"])
        return table(rows, ">>>><<<")

    def by_layer(self) -> str:
        rows = [["Layer", "Arithmetic", "Asked", "Compiled", "Kernel", "Why"]]
        for layer in self.layers:
            own = layer.attention
            name = layer.name + (f" ({own.queries} x {own.keys})" if own else "")
            share = f"{self.share([layer]):.2%}"
            rows.append([name, share, *layer.precisions, layer.kernel, layer.reason])
        return table(rows, "<><<<<")

    @staticmethod
    def _eight_bit(layers: Sequence[Layer]) -> list[str]:
        """How many were asked for in 8 bits, and how many have such a kernel."""
        compiled = sum(bool(layer.compiled and layer.compiled.quantized) for layer in layers)
        return [str(sum(layer.asked.quantized for layer in layers)), str(compiled)]


@dataclass(frozen=True)
class Inspection:
    conditions: str
    backend: str
    components: Mapping[str, Compiled]
    findings: Sequence[Finding]

    @property
    def kernels(self) -> dict[str, int]:
        return {name: sum(own.kernels.values()) for name, own in self.components.items()}

    def as_json(self) -> dict[str, Any]:
        return {
            "conditions": self.conditions,
            "backend": self.backend,
            "kernels": self.kernels,
            "findings": [asdict(finding) for finding in self.findings],
            "components": {name: asdict(own) for name, own in self.components.items()},
        }

    def text(self, layers: bool = False) -> str:
        parts = [self.conditions]
        for own in self.components.values():
            tables = [own.by_layer() if layers else own.by_kind(), own.by_length()]
            if own.precision.quantized and not layers:
                tables.insert(1, own.by_block())
            parts.append(f"{own.label} in {own.precision.name}\n" + "\n\n".join(tables))
        headings = ["Component", "Precision", "Kernels", "Reformat", "Q/DQ", "8-bit layers asked"]
        headings += ["Compiled", "Attentions fused", "Weights", "Scratch"]
        rows = [headings, *(own.summary() for own in self.components.values())]
        healthy = "No fault in what was compiled. Only `bytefusion profile` can tell its speed."
        return "\n\n".join([*parts, table(rows, "<<" + ">" * 8), verdict(self.findings, healthy)])

    def __str__(self) -> str:
        return self.text()
