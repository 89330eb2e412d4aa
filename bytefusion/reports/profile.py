"""What `profile` found: where each call's time goes."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from bytefusion.groups import grouped
from bytefusion.reports.layers import (
    LAYER_KINDS,
    Compiled,
    Finding,
    Layer,
    block_of,
    by_fix,
    verdict,
)
from bytefusion.reports.table import table
from bytefusion.reports.text import shorten_paths

QUANTIZE, REFORMAT, OTHER = "Q/DQ", "reformat", "norms and the rest"
KINDS = (*LAYER_KINDS, OTHER, QUANTIZE, REFORMAT)
SLOWEST = 10
_BUSY = 1.5  # the slowest call's time over the fastest's
Row = tuple[str, list[float]]  # a name, and its milliseconds in each configuration


@dataclass(frozen=True)
class KernelTime:
    name: str
    kind: str  # one of KINDS
    operator: str
    implementation: str
    reference: bool
    modules: Mapping[str, float]  # each one's share of the time
    ms: float  # the median
    fastest_ms: float


@dataclass(frozen=True)
class Timing:
    """One component in one configuration."""

    configuration: str
    compiled: Compiled
    kernels: Sequence[KernelTime]
    calls_ms: Sequence[float]  # whole calls, with no profiler
    first_call_ms: float
    load_ms: float

    @property
    def title(self) -> str:
        return f"{self.compiled.label} in {self.configuration}"

    @property
    def call_ms(self) -> float:
        return median(self.calls_ms)

    def ms(self, *kinds: str) -> float:
        """Of the kernels of these kinds, or of all."""
        return sum(kernel.ms for kernel in self.kernels if not kinds or kernel.kind in kinds)

    def share(self, layers: Iterable[Layer]) -> float:
        """Of all the kernels' time, with the Q/DQ and reformatting that the layers need."""
        spent = self.by_module()
        return sum(spent.get(layer.name, 0) for layer in layers) / self.ms()

    def by_kind(self) -> dict[str, float]:
        return {kind: self.ms(kind) for kind in KINDS}

    def by_module(self, group: Callable[[str], str] = str) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            for module, share in kernel.modules.items():
                totals[group(module)] += share * kernel.ms
        return dict(totals)

    def as_json(self) -> dict[str, Any]:
        return {
            "configuration": self.configuration,
            "component": self.compiled.name,
            "call_ms": self.call_ms,
            "calls_ms": list(self.calls_ms),
            "first_call_ms": self.first_call_ms,
            "load_ms": self.load_ms,
            "kinds": self.by_kind(),
            "layers": self.by_module(),
            "kernels": [asdict(kernel) for kernel in self.kernels],
        }


@dataclass(frozen=True)
class SideBySide:
    """One component in each configuration."""

    timings: Sequence[Timing]

    @property
    def headline(self) -> str:
        first, *others = self.timings
        text = f"{first.compiled.label}: {first.call_ms:,.1f} ms a call in {first.configuration}"
        for other in others:
            speed = first.call_ms / other.call_ms
            text += f", and {other.call_ms:,.1f} ms in {other.configuration}, {speed:.2f}x as fast"
        spread = max(max(own.calls_ms) / min(own.calls_ms) for own in self.timings)
        rough = f". Calls vary by {spread:.1f}x, so the machine is busy and these times are rough"
        return text + (rough if spread > _BUSY else "")

    def sections(self, layers: bool) -> dict[str, list[Row]]:
        """Each table's rows, by its heading. Without `layers`, only the slowest are listed."""
        whole = [
            {
                "All kernels": own.ms(),
                "A call, median": own.call_ms,
                "A call, fastest": min(own.calls_ms),
                "The first call": own.first_call_ms,
                "Loading": own.load_ms,
            }
            for own in self.timings
        ]
        modules = _rows(own.by_module() for own in self.timings)
        slowest = sorted(modules, key=lambda row: -max(row[1]))[:SLOWEST]
        return {
            "Kind": _rows(own.by_kind() for own in self.timings),
            "Block": _rows(own.by_module(block_of) for own in self.timings),
            **({"Layer": modules} if layers else {"Slowest layers": slowest}),
            "Whole": _rows(whole),
        }

    def cells(self, heading: str, rows: Sequence[Row]) -> list[list[str]]:
        names = [f"{own.configuration}, ms" for own in self.timings]
        lines = [[heading, *names, "Change"]]
        for name, times in rows:
            lines.append([name, *(f"{ms:,.3f}" for ms in times), f"{times[-1] - times[0]:+,.3f}"])
        return [line if len(names) > 1 else line[:-1] for line in lines]


def _rows(columns: Iterable[Mapping[str, float]]) -> list[Row]:
    listed = list(columns)
    names = dict.fromkeys(itertools.chain(*listed))
    rows = [(name, [column.get(name, 0.0) for column in listed]) for name in names]
    return [row for row in rows if any(row[1])]


@dataclass(frozen=True)
class Profile:
    conditions: str
    backend: str
    components: Mapping[str, SideBySide]
    findings: Sequence[Finding]
    healthy = "No fault found: the layers run as asked, and nothing takes undue time."

    @property
    def timings(self) -> list[Timing]:
        return [own for sides in self.components.values() for own in sides.timings]

    def as_json(self) -> dict[str, Any]:
        return {
            "conditions": self.conditions,
            "backend": self.backend,
            "findings": [asdict(finding) for finding in self.findings],
            "timings": [own.as_json() for own in self.timings],
        }

    def trace(self) -> str:
        """In Chrome's format. Only lengths were measured, so the kernels lie end to end."""
        events: list[dict[str, Any]] = []
        configurations = grouped(self.timings, lambda own: own.configuration)
        for pid, (name, timings) in enumerate(configurations.items(), 1):
            process = {"name": shorten_paths(name, Path.cwd())}
            events.append({"ph": "M", "name": "process_name", "pid": pid, "args": process})
            for tid, own in enumerate(timings, 100 * pid):
                place, title = {"pid": pid, "tid": tid}, {"name": own.compiled.label}
                events.append({"ph": "M", "name": "thread_name", **place, "args": title})
                events += [{"ph": "X", **place, **span} for span in _spans(own.kernels)]
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})

    def html(self) -> str:
        """One page that needs no other file."""
        from bytefusion.reports.page import render

        return render("profile.html", profile=self, fixes=by_fix(self.findings))

    def text(self, layers: bool = False) -> str:
        parts = [self.conditions]
        for sides in self.components.values():
            for heading, rows in sides.sections(layers).items():
                cells = sides.cells(f"{sides.timings[0].compiled.label}: {heading.lower()}", rows)
                parts.append(table(cells, "<" + ">" * (len(cells[0]) - 1)))
        headlines = "\n".join(f"{sides.headline}." for sides in self.components.values())
        return "\n\n".join([*parts, headlines, verdict(self.findings, self.healthy)])

    def __str__(self) -> str:
        return self.text()


def _spans(kernels: Sequence[KernelTime]) -> list[dict[str, Any]]:
    """Each block's span, and those of its kernels inside it. Times are in microseconds."""
    spans, now = [], 0.0
    for block, run in itertools.groupby(kernels, lambda k: block_of(next(iter(k.modules)))):
        outer: dict[str, Any] = {"name": block, "cat": "block", "ts": now}
        spans.append(outer)
        for kernel in run:
            # Eighths add up exactly, and Perfetto drops a span that overlaps the next at all.
            length = round(8000 * kernel.ms) / 8
            first, *others = kernel.modules
            title = f"{first}{f' and {len(others)} more' if others else ''}: {kernel.operator}"
            args = {"kernel": kernel.name, "implementation": kernel.implementation}
            spans.append(
                {"name": title, "cat": kernel.kind, "ts": now, "dur": length, "args": args}
            )
            now += length
        outer["dur"] = now - outer["ts"]
    return spans
