"""Draws the same prompts and seeds in float and in other configurations, and scores the images."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from bytefusion.calibration.prompts import fingerprint, read_prompts
from bytefusion.errors import BytefusionError
from bytefusion.pipelines.checks import calls_are_slow
from bytefusion.pipelines.fast_plan import usable_fast
from bytefusion.pipelines.pipeline import Pipeline
from bytefusion.pipelines.stages import Stages
from bytefusion.reports.quality import SHOWN, Comparison, Outcome, Pair, Score
from bytefusion.settings import FLOATS, PERCEPTUAL_MODEL, BuildSettings, ImageSettings, Place
from bytefusion.values import expanded
from bytefusion.workflows.configurations import (
    configuration,
    float_beside,
    listed,
    on_one_back_end,
    take_shared_options,
)
from bytefusion.workflows.scores import Perceptual, psnr, ssim

log = logging.getLogger(__name__)

PROMPTS = Path(__file__).with_name("prompts.txt")
MAX_IMAGES = 1024
MAX_PIXELS = 2**29  # of one configuration's images, which stay in memory beside the float ones


def compare(
    model: Place = "xl-1.0",
    configs: Sequence[Place] = ("int8",),
    prompts: Place | Sequence[str] | None = None,
    *,
    reference: str | None = None,
    perceptual_model: Place | None = PERCEPTUAL_MODEL,
    **options: Any,
) -> Comparison:
    """Each of `configs` is `FORMAT[:LEVEL]` or `[FORMAT:]RECIPE.toml`.

    `prompts` is a list or a file. `options` are those of Pipeline.load and of a pipeline's call.
    """
    build = take_shared_options(options)
    if reference is not None and str(reference).lower() not in FLOATS:
        raise BytefusionError(f"--reference is one of {', '.join(FLOATS)}, not {reference!r}.")
    named = dict(configuration(config, build) for config in listed(configs))
    if len(named) < len(listed(configs)):
        log.warning("A configuration is asked for twice, and is drawn once.")
    chosen = on_one_back_end(model, [*named.values()])
    candidates = {name: stages.settings for name, stages in zip(named, chosen, strict=True)}
    first = next((stages for stages in chosen if stages.settings.level), chosen[0])
    floats = replace(float_beside(first, reference), vae_precision=None)
    image = first.checkpoint.image_settings(**options)
    image = usable_fast(first, image)
    texts, count = comparison_prompts(first, prompts, image)
    perceptual = None if perceptual_model is None else Perceptual(perceptual_model)

    originals: list[Image] = []

    def outcome(name: str, settings: BuildSettings) -> Outcome:
        log.info("Drawing %d images in %s", count, name)
        gc.collect()  # the last configuration's engines
        stages = Stages(model, settings)
        calls = None if settings is floats else image.fast_calls
        name += f", {calls} calls" if calls else ""
        own = options | {"fast": False, "fast_calls": calls}
        pipe = Pipeline(stages)
        drawn = pipe(texts, **own)  # all at once, as scoring would disturb timing
        shapes = stages.shapes("unet", pipe.drawn or image)
        del pipe
        recipe = stages.recipe("unet", shapes)
        unet = stages.unet_bytes(shapes), len(recipe.layers) if recipe else 0
        if settings is floats:
            originals.extend(drawn.images)
            return Outcome(name, drawn.latency, *unet, [], [])
        pairs = []
        for prompt, seed, *pair in zip(
            drawn.prompts, drawn.seeds, originals, drawn.images, strict=True
        ):
            distance = perceptual(*pair) if perceptual else None
            pairs.append(Pair(Score(prompt, seed, psnr(*pair), ssim(*pair), distance), *pair))
        worst = sorted(pairs, key=lambda pair: pair.score.psnr)[:SHOWN]
        return Outcome(name, drawn.latency, *unet, [pair.score for pair in pairs], worst)

    title = str(floats.asked).upper()
    outcomes = [outcome(title, floats), *(outcome(*entry) for entry in candidates.items())]
    return Comparison(first.checkpoint.name, image, outcomes[0], outcomes[1:])


def comparison_prompts(
    stages: Stages, source: Place | Sequence[str] | None, image: ImageSettings
) -> tuple[list[str], int]:
    """Prompts that calibration has not seen, and how many images they make."""
    if isinstance(source, str) and not os.access(expanded(source), os.F_OK):
        raise BytefusionError(f"There is no file {source!r}. Give prompts as a list or a file.")
    texts = _unseen_prompts(stages, source)
    count = len(texts) * image.batch_size * image.batch_count
    if count > (limit := min(MAX_IMAGES, MAX_PIXELS // (image.height * image.width))):
        raise BytefusionError(
            f"That is {count:,} images, and compare takes {limit:,} at this size. Ask for fewer."
        )
    return texts, count


def _unseen_prompts(stages: Stages, source: Place | Sequence[str] | None) -> list[str]:
    seen = set(stages.calibration_fingerprints()) if stages.settings.level else set()
    if source is not None:
        prompts = read_prompts(source)
        if known := [prompt for prompt in prompts if fingerprint(prompt) in seen]:
            raise BytefusionError(
                f"{known[0]!r} is also a calibration prompt, so its score would flatter. "
                "Compare on other prompts."
            )
        return prompts
    checkpoint = stages.checkpoint
    ours = checkpoint.card.get("comparison_prompts") or read_prompts(PROMPTS)
    prompts = [prompt for prompt in ours if fingerprint(prompt) not in seen]
    if not prompts:
        raise BytefusionError("Calibration uses all of compare's prompts. Give it others.")
    if len(prompts) < len(ours):
        log.info("Leaving out %d prompts that calibration uses", len(ours) - len(prompts))
    return prompts[:2] if calls_are_slow(stages) else prompts
