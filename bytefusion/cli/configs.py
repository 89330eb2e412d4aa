"""The configurations that a command takes side by side, from --config and the format flags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from bytefusion.cli import options
from bytefusion.precision import Precision


def config_option(how_many: str) -> Callable[[options.Command], options.Command]:
    text = f"FORMAT[:LEVEL] or [FORMAT:]RECIPE.toml, such as int8:3. {how_many}"
    return click.option("--config", "configs", multiple=True, metavar="SPEC", help=text)


CONFIGURATION_FLAGS = (*Precision, "quant_level", "recipe")


def configs_from_flags(rest: dict[str, Any], default: bool) -> list[str]:
    """Takes the options that txt2img chooses its one configuration with out of `rest`."""
    formats: list[Precision] = [p for p in Precision if rest.pop(p)]
    level, recipe = rest.pop("quant_level"), rest.pop("recipe")
    if level is not None and recipe:
        raise click.UsageError("Put the level in the recipe file, or leave out --recipe.")
    detail = str(recipe or "") if level is None else f"{level:g}"
    if not any(p.quantized for p in formats):
        if recipe:
            return [*map(str, formats), detail]
        if level is not None and (formats or not default):
            raise click.UsageError(
                "--quant-level goes with --int8 or --fp8. Or write --config int8:3."
            )
        if default and not formats:
            formats = [Precision.INT8]
    return [f"{p}:{detail}" if p.quantized else str(p) for p in formats]
