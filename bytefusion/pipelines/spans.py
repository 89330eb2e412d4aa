"""The shapes that one engine takes: a single one if it is static, a range if it is dynamic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, astuple, dataclass, replace

from bytefusion.calibration.recipe import Recipe
from bytefusion.models.components import Shapes
from bytefusion.store import Json


@dataclass(frozen=True)
class Span:
    low: Shapes
    usual: Shapes  # that the engine is tuned for
    high: Shapes

    @classmethod
    def only(cls, shapes: Shapes) -> Span:
        return cls(shapes, shapes, shapes)

    @classmethod
    def around(cls, usual: Shapes, *others: Shapes) -> Span:
        """The narrowest that covers them all."""
        axes = list(zip(*map(astuple, (usual, *others)), strict=True))
        return cls(Shapes(*map(min, axes)), usual, Shapes(*map(max, axes)))

    @classmethod
    def of(cls, details: Json) -> Span | None:
        """That of an engine, from the details in its manifest. None for a static one."""
        parts = details.get("span")
        return cls(**{part: Shapes(**sizes) for part, sizes in parts.items()}) if parts else None

    @property
    def dynamic(self) -> bool:
        return self.low != self.high

    def as_json(self) -> Json | None:
        return asdict(self) if self.dynamic else None

    def covers(self, shapes: Shapes) -> bool:
        axes = zip(*map(astuple, (self.low, shapes, self.high)), strict=True)
        return all(low <= size <= high for low, size, high in axes)

    def describe(self, pixels_per_latent: int) -> str:
        def sizes(axis: str, scale: int) -> str:
            ends = (getattr(end, axis) * scale for end in (self.low, self.high))
            return f"{axis} {'-'.join(map(str, dict.fromkeys(ends)))}"

        sides = [sizes(axis, pixels_per_latent) for axis in ("width", "height")]
        more = {"batch": self.high.batch > 1, "tokens": self.high.tokens > Shapes.tokens}
        return ", ".join(sides + [sizes(axis, 1) for axis, shown in more.items() if shown])

    def ruled(self, recipe: Recipe, max_tokens: int | None) -> Recipe:
        """An attention is quantized only if it fuses at the largest shape and at the smallest."""
        largest = recipe.at(self.high, max_tokens)
        if not self.dynamic:
            return largest
        fewer = replace(recipe, attentions=largest.attentions, float_layers=largest.float_layers)
        return fewer.at(self.low, max_tokens)


def narrowest(shapes: Shapes, spans: Iterable[Span], built: Callable[[Span], bool]) -> Span | None:
    """Of the engines that are built and cover `shapes`. A static one is the narrowest of all."""

    def width(span: Span) -> int:
        ends = zip(astuple(span.low), astuple(span.high), strict=True)
        return math.prod(high - low + 1 for low, high in ends)

    covering = [span for span in (Span.only(shapes), *spans) if span.covers(shapes)]
    return next(filter(built, sorted(covering, key=width)), None)
