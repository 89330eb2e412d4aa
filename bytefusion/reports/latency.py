"""Where a run's time went."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from bytefusion.groups import grouped
from bytefusion.reports.table import table

OTHER = "Other"  # the row for all that is not an engine


@dataclass(frozen=True)
class ModuleTime:
    name: str
    precision: str
    calls: int
    ms: float

    @property
    def title(self) -> str:
        if self.calls == 0 and "CLIP" in self.name:
            return f"{self.name} (cached)"
        return (
            self.name if self.calls == 1 and self.name != "UNet" else f"{self.name} x {self.calls}"
        )


@dataclass(frozen=True)
class Latency:
    """Totals over all of a run's images. The modules add up to `pipeline_ms`."""

    backend: str
    device: str
    images: int
    modules: tuple[ModuleTime, ...]
    setup_ms: Mapping[str, float]  # by stage; never a part of the pipeline's time

    @property
    def pipeline_ms(self) -> float:
        return sum(module.ms for module in self.modules)

    @property
    def engines_ms(self) -> float:
        return sum(module.ms for module in self.modules if module.name != OTHER)

    @property
    def images_per_second(self) -> float:
        return 1000 * self.images / self.pipeline_ms

    def __add__(self, other: Latency) -> Latency:
        alike = grouped((*self.modules, *other.modules), lambda row: (row.name, row.precision))
        totals = (
            ModuleTime(*key, sum(row.calls for row in rows), sum(row.ms for row in rows))
            for key, rows in alike.items()
        )
        modules = tuple(sorted(totals, key=lambda row: row.name == OTHER))
        setup = Counter(self.setup_ms)
        setup.update(other.setup_ms)
        images = self.images + other.images
        return replace(self, images=images, modules=modules, setup_ms=dict(setup))

    def as_json(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "device": self.device,
            "pipeline_ms": self.pipeline_ms,
            "images_per_second": self.images_per_second,
            "modules": [asdict(module) for module in self.modules],
            "setup_ms": dict(self.setup_ms),
        }

    def __str__(self) -> str:
        def row(name: str, precision: str, ms: float) -> tuple[str, ...]:
            return name, precision, f"{ms:,.1f}", f"{ms / self.pipeline_ms:.1%}"

        rows = [row(module.title, module.precision, module.ms) for module in self.modules]
        header, total = (
            ("Module", "Precision", "ms", "Share"),
            row("Pipeline", "", self.pipeline_ms),
        )
        lines = [
            table([header, *rows, total], "<<>>"),
            f"{self.images_per_second:.3g} images/s on {self.backend} ({self.device})",
        ]
        if self.setup_ms:
            stages = ", ".join(f"{stage} {ms / 1000:.1f} s" for stage, ms in self.setup_ms.items())
            lines.append(f"Not counted above: {stages}")
        return "\n".join(lines)
