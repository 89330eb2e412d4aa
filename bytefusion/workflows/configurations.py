"""The configurations that workflows take side by side, such as `int8:3`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bytefusion.engines.registry import native_float
from bytefusion.errors import BytefusionError
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import LEVELS, Precision
from bytefusion.settings import CALIBRATION, FLOATS, BuildSettings, Place, take_build_options
from bytefusion.values import expanded

CHOICE = ("precision", "quant_level", "recipe")  # what a configuration sets


def take_shared_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes those that all configurations share out of `options`, which leaves the image's."""
    if misplaced := options.keys() & set(CHOICE):
        raise BytefusionError(f'Give {min(misplaced)} as part of configs, such as ["int8:3"].')
    return take_build_options(options)


def listed(configs: Place | Sequence[Place]) -> Sequence[Place]:
    if not configs:
        raise BytefusionError("Give at least one configuration, such as int8:2.5.")
    return [configs] if isinstance(configs, str | os.PathLike) else configs


def configuration(config: Place, build: dict[str, Any]) -> tuple[str, BuildSettings]:
    """The name and the settings that `FORMAT[:LEVEL]` or `[FORMAT:]RECIPE.toml` stands for."""
    text = str(config)
    head, _, rest = text.partition(":")
    precision = head.lower() if head.lower() in tuple(Precision) else None
    rest = rest if precision else text
    if rest.replace(".", "", 1).isdecimal() and precision:
        if float(rest) not in LEVELS or precision in FLOATS:
            levels = ", ".join(map(str, LEVELS))
            raise BytefusionError(f"There is no {text}. int8 and fp8 have the levels {levels}.")
        settings = BuildSettings(**build, precision=precision, quant_level=float(rest))
    elif precision and not rest:
        settings = BuildSettings(**build, precision=precision)
    elif rest.lower().endswith(".toml") or expanded(rest).is_file():
        settings = BuildSettings(**build, precision=precision, recipe=rest)
    else:
        raise BytefusionError(
            f"{text!r} is not a configuration. Write a format (fp16), a format and a level "
            "(int8:2.5), or a recipe (mine.toml or fp8:mine.toml)."
        )
    return name_of(settings), settings


def name_of(settings: BuildSettings, otherwise: Precision | None = None) -> str:
    """`otherwise` is the precision of settings that name none."""
    level = f"level {settings.level:g}" if settings.level else ""
    return f"{str(settings.asked or otherwise).upper()} {settings.recipe or level}".strip()


def on_one_back_end(model: Place, choices: Sequence[BuildSettings]) -> list[Stages]:
    """So that only the numbers differ. Each choice is checked, and no work is done."""
    max(choices, key=lambda settings: settings.level or 0).warn_of_unused()
    name = Stages(model, next((own for own in choices if own.level), choices[0])).backend_name
    return [Stages(model, replace(settings, backend=name)) for settings in choices]


def only_for_8_bits(settings: BuildSettings) -> list[str]:
    """The options that a float run has no use for."""
    vae = ["vae_precision"] if settings.vae_asked and settings.vae_asked.quantized else []
    return [*CALIBRATION, *vae, "statistics", "float_precision", "mha_max_seq_len"]


def float_beside(stages: Stages, precision: str | None = None) -> BuildSettings:
    """The same run in the float that its other layers have, or in `precision`."""
    settings = stages.settings
    changes = {n: getattr(BuildSettings, n) for n in (*CHOICE, *only_for_8_bits(settings))}
    changes["precision"] = precision or settings.floats_asked or native_float(stages.backend)
    return replace(settings, backend=stages.backend_name, **changes)
