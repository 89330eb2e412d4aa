"""The page of `compare`: speed against quality, image pairs and difference maps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops

from bytefusion.reports.page import render
from bytefusion.reports.quality import Comparison, Pair

WHITE_AT = 64  # the difference, of 255, that a map shows as white


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    step: float
    start: float  # in the plot's own units
    end: float

    @staticmethod
    def around(low: float, high: float, start: float, end: float) -> _Axis:
        least = max(high - low, 0.5) / 6
        power = 10 ** math.floor(math.log10(least))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= least)
        return _Axis(step * (low // step), step * (high // step + 1), step, start, end)

    def at(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[str, float]]:
        values = np.arange(self.low, self.high + self.step / 2, self.step)
        return [(f"{value:g}", self.at(value)) for value in values]


def comparison_page(comparison: Comparison) -> str:
    outcomes = comparison.configurations
    points = [(comparison.speed(outcome), outcome.summary()["psnr"]) for outcome in outcomes]
    speeds, worst = [speed for speed, _ in points], [score["worst"] for _, score in points]
    originals = {p.score.seed: p.original for outcome in outcomes for p in outcome.worst_pairs}
    return render(
        "comparison.html",
        comparison=comparison,
        points=points,
        x=_Axis.around(0, max(1, *speeds), 56, 624),
        y=_Axis.around(min(worst), max(score["mean"] for _, score in points), 270, 20),
        originals=originals,
        difference_map=_difference_map,
        white_at=WHITE_AT,
    )


def _difference_map(pair: Pair) -> Image.Image:
    """Black through red and yellow to white, by the square root, so that faint changes show."""
    difference = np.asarray(ImageChops.difference(pair.original, pair.image)).max(2)
    heat = 3 * np.sqrt(np.arange(256) / WHITE_AT)[:, None] - np.arange(3)
    picture = Image.fromarray(difference)
    picture.putpalette((255 * heat.clip(0, 1)).astype(np.uint8).tobytes())
    return picture
