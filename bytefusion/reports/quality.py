"""What `compare` found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from PIL.Image import Image

from bytefusion.reports.latency import Latency
from bytefusion.reports.table import megabytes, table
from bytefusion.settings import ImageSettings

SHOWN = 12  # image pairs kept for each configuration
# Each score's heading, its format, and which end is the worst.
METRICS = {
    "psnr": ("PSNR dB", ".1f", min),
    "ssim": ("SSIM", ".4f", min),
    "perceptual": ("DINOv2", ".4f", max),
}


@dataclass(frozen=True)
class Score:
    prompt: str
    seed: int
    psnr: float
    ssim: float
    perceptual: float | None


@dataclass(frozen=True)
class Pair:
    score: Score
    original: Image
    image: Image


@dataclass(frozen=True)
class Outcome:
    """One configuration. The float reference has no scores."""

    name: str
    latency: Latency
    unet_bytes: int
    quantized_layers: int
    scores: Sequence[Score]
    worst_pairs: Sequence[Pair]

    @property
    def ms_per_image(self) -> float:
        return self.latency.pipeline_ms / self.latency.images

    @property
    def emulated(self) -> bool:
        return any("emulated" in module.precision for module in self.latency.modules)

    def precision_of(self, module: str) -> str:
        return next(m.precision for m in self.latency.modules if m.name == module).split()[0]

    def summary(self) -> dict[str, dict[str, float]]:
        """The `mean` and the `worst` of each score that was measured."""
        found = {}
        for metric, (_, _, worst) in METRICS.items():
            values = [getattr(score, metric) for score in self.scores]
            if values and None not in values:
                found[metric] = {"mean": fmean(values), "worst": worst(values)}
        return found

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            **self.summary(),
            "ms_per_image": self.ms_per_image,
            "unet_bytes": self.unet_bytes,
            "quantized_layers": self.quantized_layers,
            "modules": self.latency.as_json()["modules"],
            "images": [asdict(score) for score in self.scores],
        }


@dataclass(frozen=True)
class Comparison:
    model: str
    image: ImageSettings
    reference: Outcome
    configurations: Sequence[Outcome]

    @property
    def conditions(self) -> str:
        latency, image = self.reference.latency, self.image
        count = f"{latency.images} image{'s' * (latency.images > 1)}"
        return (
            f"{self.model}: {count} of {image.width}x{image.height} in "
            f"{image.steps} steps, on {latency.backend} ({latency.device}), "
            f"against {self.reference.name}"
        )

    def rows(self) -> list[list[str]]:
        measured = [(m, *METRICS[m][:2]) for m in self.configurations[0].summary()]
        headings = [text for _, heading, _ in measured for text in (heading, "worst")]
        rows = [["Configuration", *headings, "ms/image", "Speed", "Engine"]]
        rows[0] += ["8-bit layers", "Floats", "VAE"]
        for outcome in (self.reference, *self.configurations):
            found = outcome.summary()
            scores = [
                format(found[metric][part], style) if found else ""
                for metric, _, style in measured
                for part in ("mean", "worst")
            ]
            rows.append(
                [
                    outcome.name + (" (emulated)" if outcome.emulated else ""),
                    *scores,
                    f"{outcome.ms_per_image:,.0f}",
                    f"{self.speed(outcome):.2f}x",
                    megabytes(outcome.unet_bytes),
                    str(outcome.quantized_layers),
                    *map(outcome.precision_of, ("CLIP", "VAE-Dec")),
                ]
            )
        return rows

    def speed(self, outcome: Outcome) -> float:
        return self.reference.ms_per_image / outcome.ms_per_image

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "backend": self.reference.latency.backend,
            "settings": self.image.as_json(),
            "reference": self.reference.as_json(),
            "configurations": [outcome.as_json() for outcome in self.configurations],
        }

    def html(self) -> str:
        """One page that needs no other file."""
        from bytefusion.reports.comparison_page import comparison_page

        return comparison_page(self)

    def __str__(self) -> str:
        rows = self.rows()
        return f"{self.conditions}\n{table(rows, '<' + '>' * (len(rows[0]) - 1))}"
