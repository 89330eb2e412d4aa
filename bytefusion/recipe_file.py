"""The TOML file of `--recipe`: a level and overrides by glob, or a float format alone."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from bytefusion.errors import BytefusionError, read_text
from bytefusion.precision import LEVELS, Precision

FORMAT = 1
_KEYS = ("format", "precision", "level", "keep_sensitive", "layers")


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    precision: Precision | None
    level: float | None
    keep_sensitive: bool
    patterns: Mapping[str, bool]  # whether each one's layers are quantized, in the file's order

    def overrides(self, names: Sequence[str]) -> dict[str, bool]:
        """Whether to quantize, for each of `names` that a pattern matches. The last one wins."""
        chosen: dict[str, bool] = {}
        for pattern, quantized in self.patterns.items():
            glob = pattern.strip().lower()
            found = [n for n in names if fnmatchcase(n, glob) or fnmatchcase(n, f"{glob}.*")]
            if not found:
                inner = [name for name in names if glob in name]
                near = f"*{glob}*" if inner else difflib.get_close_matches(glob, names, 1, 0)[0]
                raise BytefusionError(
                    f"{self.path}: {pattern!r} matches no layer that can be quantized. Try one "
                    f"like {near!r}; * stands for any text. The embeddings, conv_in, conv_out "
                    "and conv_shortcut are always float."
                )
            chosen |= dict.fromkeys(found, quantized)
        return chosen


def read_recipe(path: Path) -> RecipeFile:
    try:
        return _parse_recipe(path)
    except RecursionError:  # from tomllib, or from the repr of a value in an error message
        raise BytefusionError(
            f"{path}: its arrays or tables are nested too deeply. A recipe has only top-level "
            "keys and a [layers] table."
        ) from None


def _parse_recipe(path: Path) -> RecipeFile:
    def refuse(problem: str) -> BytefusionError:
        return BytefusionError(f"{path}: {problem}.")

    try:
        written = tomllib.loads(read_text(path, "the recipe"))
    except ValueError as error:  # TOMLDecodeError, or an integer past Python's digit limit
        rules = "Patterns and words need double quotes, true and false are in lower case"
        raise refuse(f"not valid TOML ({error}). {rules}, and no key may repeat") from error
    content: dict[str, Any] = {}
    for key, value in written.items():
        if (plain := key.lower().replace("-", "_")) not in _KEYS:
            raise refuse(f"unknown key {key!r}. The keys are {', '.join(_KEYS[:-1])} and [layers]")
        if content.setdefault(plain, value) is not value:
            raise refuse(f"{plain} is given twice")
    if not content:
        raise refuse("the file is empty. A recipe needs at least a line such as `level = 3`")
    if content.get("format", FORMAT) != FORMAT:
        raise refuse(f"this release reads format = {FORMAT}, not {content['format']!r:.60}")
    precision, level = content.get("precision"), content.get("level")
    keep_sensitive, layers = content.get("keep_sensitive", True), content.get("layers", {})
    if precision is not None and str(precision).lower() not in tuple(Precision):
        raise refuse(f"precision is one of {', '.join(Precision)}, not {precision!r:.60}")
    precision = precision and Precision(precision.lower())
    if precision and not precision.quantized and (extra := content.keys() - _KEYS[:2]):
        raise refuse(f"{precision} quantizes nothing, so it takes no {min(extra)}")
    if level is not None and (level not in LEVELS or level is True):
        raise refuse(
            f"level is one of the numbers {', '.join(map(str, LEVELS))}, not {level!r:.60}"
        )
    if not isinstance(keep_sensitive, bool):
        raise refuse(f"keep_sensitive is true or false, not {keep_sensitive!r:.60}")
    if not isinstance(layers, dict):
        raise refuse('[layers] is a table, with lines such as "mid_block.*" = "float"')
    for pattern, choice in layers.items():
        if pattern.lower() in _KEYS:
            raise refuse(f"{pattern} belongs above [layers]")
        if isinstance(choice, dict):
            raise refuse(f"the pattern that starts with {pattern!r} needs double quotes")
        if str(choice).lower() not in ("float", "quantized"):
            raise refuse(f'{pattern!r} is "float" or "quantized", not {choice!r:.60}')
    patterns = {pattern: choice.lower() == "quantized" for pattern, choice in layers.items()}
    return RecipeFile(path, precision, level, keep_sensitive, patterns)


def recipe_text(
    precision: Precision, level: float | None = None, floats: Sequence[str] = ()
) -> str:
    """A file that keeps the modules named in `floats` in float."""
    lines = [f"format = {FORMAT}", f'precision = "{precision}"']
    lines += [f"level = {level:g}"] if level else []
    lines += ["", "[layers]", *(f'"{name}" = "float"' for name in floats)] if floats else []
    return "\n".join(lines) + "\n"
