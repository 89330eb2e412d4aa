"""Single values as people give them: paths, sizes, ranges and numbers within limits."""

from __future__ import annotations

import math
import os
import re
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from bytefusion.errors import BytefusionError


def several(asked: Any) -> list[Any]:
    """The values of an option that takes one or a list."""
    return [] if asked is None else list(asked) if isinstance(asked, list | tuple) else [asked]


def plain(value: Any) -> Any:
    """NumPy's numbers as Python's."""
    return value.item() if isinstance(value, Real) and hasattr(value, "item") else value


def expanded(place: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. Path.expanduser raises for a name such as `~draft.toml`."""
    return Path(os.path.expanduser(place))  # noqa: PTH111


def lora_of(text: str, folder: Path = Path()) -> tuple[Path, float]:
    """From `PATH[:WEIGHT]`, where a relative path starts at `folder`."""
    stem, _, weight = text.rpartition(":")
    whole, path = (folder / expanded(own) for own in (text, stem))
    if stem and not os.path.exists(whole):  # noqa: PTH110
        try:
            return path, float(weight.replace(",", "."))
        except ValueError:
            if os.path.exists(path):  # noqa: PTH110
                raise BytefusionError(
                    f"The weight in {text} is not a number such as 0.8."
                ) from None
    return whole, 1.0


def size_from(text: str) -> tuple[int, int]:
    """The width and the height in `1344x768`."""
    if not (sides := re.fullmatch(r" *([0-9]{1,9}) *[xX\u00d7] *([0-9]{1,9}) *", text)):
        raise BytefusionError(f"A size is WIDTHxHEIGHT, such as 1344x768, not {text!r:.60}.")
    return int(sides[1]), int(sides[2])


def ranges(option: str, asked: object) -> list[tuple[int, int]]:
    """The ends of each item in `768`, `[768, 1024]`, `range(1, 5)` or `"512-768,1024"`."""
    listed = asked if isinstance(asked, list | tuple | range) else str(asked).split(",")
    ends = []
    for item in listed or [""]:
        if not (match := re.fullmatch(r" *([0-9]{1,9}) *(?:- *([0-9]{1,9}) *)?", str(item))):
            raise BytefusionError(
                f"{option} takes a number, a range such as 512-1024 or a list such as "
                f"768,1024,1344, not {asked!r:.60}."
            )
        low, high = int(match[1]), int(match[2] or match[1])
        if low > high:
            raise BytefusionError(f"{option} {item} runs backwards. Write {high}-{low}.")
        ends.append((low, high))
    return ends


def whole(option: str, value: object, low: int, high: int) -> None:
    if value is not None and not (
        isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high
    ):
        raise BytefusionError(
            f"{option} must be a whole number from {low} to {high:,}, not {value!r}."
        )


def number(option: str, value: object, low: float, high: float) -> None:
    real = isinstance(value, Real) and not isinstance(value, bool) and float(value)
    if value is not None and (real is False or not (low <= real <= high and math.isfinite(real))):
        limits = f"from {low:g} " + ("up" if high == math.inf else f"to {high:g}")
        raise BytefusionError(f"{option} must be a number {limits}, not {value!r}.")
