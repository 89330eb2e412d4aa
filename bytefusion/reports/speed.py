"""What `bench` found: times, memory and starts, side by side."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bytefusion.reports.page import render
from bytefusion.reports.table import table
from bytefusion.settings import ImageSettings


@dataclass(frozen=True)
class Times:
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float | None:
        """The interquartile range. One sample has none."""
        if len(self.samples) < 2:
            return None
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return high - low

    def as_json(self) -> dict[str, Any]:
        return {"median_ms": self.median, "spread_ms": self.spread, "samples_ms": self.samples}

    def __str__(self) -> str:
        spread = "" if self.spread is None else f" ({self.spread:,.1f})"
        return f"{self.median:,.1f}{spread}"


@dataclass
class Entry:
    """One contender, over all its turns."""

    name: str
    precisions: Mapping[str, str]
    failure: str | None = None
    unet_calls: int = 0
    peak_bytes: int = 0
    gpu_bytes: int = 0
    cold_first_step_s: float | None = None
    first_steps_s: list[float] = field(default_factory=list)
    batches: list[dict[str, float]] = field(default_factory=list)  # milliseconds by module

    def add_turn(
        self, drawings: list[dict[str, Any]], first_step_s: float, peak_bytes: int, gpu_bytes: int
    ) -> None:
        self.batches += [drawing["ms"] for drawing in drawings]
        self.unet_calls = drawings[0]["unet_calls"]
        self.first_steps_s.append(first_step_s)
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        self.gpu_bytes = max(self.gpu_bytes, gpu_bytes)

    @property
    def pipeline(self) -> Times:
        return Times([sum(batch.values()) for batch in self.batches])

    @property
    def modules(self) -> dict[str, Times]:
        return {name: Times([batch[name] for batch in self.batches]) for name in self.batches[0]}

    @property
    def warm_start_s(self) -> float:
        return statistics.median(self.first_steps_s) - self._step_s

    @property
    def cold_start_s(self) -> float | None:
        return None if self.cold_first_step_s is None else self.cold_first_step_s - self._step_s

    @property
    def _step_s(self) -> float:
        """Starts are timed to the end of the first step, so that they hold what it compiles."""
        return self.modules["UNet"].median / self.unet_calls / 1000


@dataclass(frozen=True)
class Speeds:
    model: str
    image: ImageSettings
    sampler: str
    machine: str
    rounds: int
    entries: Sequence[Entry]

    @property
    def finished(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.failure]

    @property
    def modules(self) -> list[str]:
        names = dict.fromkeys(name for entry in self.finished for name in entry.batches[0])
        return sorted(names, key=lambda name: name == "Other")

    @property
    def title(self) -> str:
        image = self.image
        return (
            f"{self.model}, {image.width}x{image.height}, batch {image.batch_size}, "
            f"{self.sampler} x {image.steps}, guidance {image.guidance_scale:g}, on {self.machine}"
        )

    def speed(self, entry: Entry) -> float:
        """Against the first that finished."""
        return self.finished[0].pipeline.median / entry.pipeline.median

    def as_json(self) -> dict[str, Any]:
        configurations = [
            {
                "name": entry.name,
                "speed": self.speed(entry),
                "pipeline": entry.pipeline.as_json(),
                "modules": [
                    {"name": n, "precision": entry.precisions.get(n), **times.as_json()}
                    for n, times in entry.modules.items()
                ],
                "unet_calls": entry.unet_calls,
                "peak_bytes": entry.peak_bytes,
                "gpu_bytes": entry.gpu_bytes or None,
                "cold_start_s": entry.cold_start_s,
                "warm_start_s": entry.warm_start_s,
            }
            for entry in self.finished
        ]
        return {
            "model": self.model,
            "image": self.image.as_json(),
            "sampler": self.sampler,
            "machine": self.machine,
            "rounds": self.rounds,
            "configurations": configurations,
            "failures": {entry.name: entry.failure for entry in self.entries if entry.failure},
        }

    def svg(self) -> str:
        longest = max((entry.pipeline.median for entry in self.finished), default=1)
        return render("speed.svg", speeds=self, modules=self.modules, longest=longest)

    def __str__(self) -> str:
        totals = [["", "Pipeline ms", "Speed", "UNet calls", "Memory", "Cold start", "Warm start"]]
        parts = [["ms", *self.modules]]
        for entry in self.finished:
            gpu = f" + {entry.gpu_bytes / 1e9:.1f} on the GPU" if entry.gpu_bytes else ""
            starts = (entry.cold_start_s, entry.warm_start_s)
            totals.append(
                [
                    entry.name,
                    str(entry.pipeline),
                    f"{self.speed(entry):.2f}x",
                    str(entry.unet_calls),
                    f"{entry.peak_bytes / 1e9:.1f} GB{gpu}",
                    *("" if seconds is None else f"{seconds:.1f} s" for seconds in starts),
                ]
            )
            parts.append([entry.name, *(str(entry.modules.get(name, "")) for name in self.modules)])
        fewest = min((len(entry.batches) for entry in self.finished), default=0)
        note = f"Medians of {fewest} or more batches, with interquartile ranges in brackets."
        if fewest == 1:
            note = "A time with no range in brackets is of one batch. Raise --rounds for more."
        aligned = "<" + ">" * len(self.modules)
        return "\n\n".join([self.title, table(totals, "<>>>>>>"), table(parts, aligned), note])
