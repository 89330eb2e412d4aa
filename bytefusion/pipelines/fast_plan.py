"""Derives `--fast`'s steps from whole runs of the engines in hand, once for each schedule."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from bytefusion.calibration.effort import FIRST_SEED
from bytefusion.calibration.prompts import fingerprint
from bytefusion.engines.reference import require_finite
from bytefusion.errors import BytefusionError
from bytefusion.models.components import DENOISERS, Engine
from bytefusion.models.tokens import TEXT_ENCODERS
from bytefusion.notices import notices
from bytefusion.pipelines.canvas import trial_canvas
from bytefusion.pipelines.denoise import Batch, Denoising
from bytefusion.pipelines.fast import Shortcut, gram_of, step_responses
from bytefusion.pipelines.schedulers import Leg, legs_of, sampler_name
from bytefusion.pipelines.stages import Stages
from bytefusion.pipelines.text import Embeddings
from bytefusion.progress import counted, progress_bar
from bytefusion.settings import ImageSettings
from bytefusion.store import Json

log = logging.getLogger(__name__)


FEWEST_STEPS = 10
USUAL_SHARE = 0.4  # of the steps
_SCHEDULE = ("steps", "scheduler", "timestep_spacing", "refiner_start", "fast_calls")


def usable_fast(stages: Stages, image: ImageSettings) -> ImageSettings:
    """With `fast_calls` filled in, or with a warning and neither option where they cannot help."""
    leg = legs_of(stages.checkpoint, image)[0]
    if not (image.fast or image.fast_calls):
        return image
    sampler, steps = sampler_name(leg.scheduler), min(image.steps, len(leg.steps))
    if (image.fast_calls or 0) > steps:
        raise BytefusionError(
            f"--fast-calls {image.fast_calls} is more than the {steps} steps that the UNet makes."
        )
    if steps and step_responses(replace(leg, steps=leg.steps[:1])) is None:
        obstacle = f"{sampler}, which adds noise at each step (Euler does not)"
    elif image.fast_calls is None and steps < FEWEST_STEPS:
        obstacle = f"fewer than {FEWEST_STEPS} steps"
    else:
        if sampler.endswith("Karras"):
            notices.warning("With Karras sigmas, fewer --steps are about as good as --fast.")
        return replace(image, fast_calls=image.fast_calls or max(round(USUAL_SHARE * steps), 6))
    notices.warning("--fast cannot help with %s, so every step is computed.", obstacle)
    return replace(image, fast=False, fast_calls=None)


class Shortcuts:
    """Keeps the last one, as finding it again steps through the whole schedule."""

    def __init__(self) -> None:
        self._last: dict[object, Shortcut | None] = {}

    def __call__(
        self, stages: Stages, engines: Mapping[str, Engine], image: ImageSettings
    ) -> Shortcut | None:
        shapes = stages.shapes("unet", image)
        key = shapes, image.guided, image.share, *(getattr(image, name) for name in _SCHEDULE)
        if key not in self._last:
            self._last = {key: shortcut_for(stages, engines, image)}
        return self._last[key]


def shortcut_for(
    stages: Stages, engines: Mapping[str, Engine], image: ImageSettings
) -> Shortcut | None:
    """None if every step calls the UNet. `image` is from `usable_fast`."""
    if (calls := image.fast_calls) is None:
        return None
    leg = legs_of(stages.checkpoint, image)[0]
    responses = step_responses(leg)
    assert responses is not None
    # The model's own guidance, so that trying other scales needs no new runs.
    usual = stages.checkpoint.image_settings()
    scale = usual.guidance_scale if image.guided == usual.guided else 2.0 * image.guided
    plain = replace(image, guidance_scale=scale, input_image=None, mask=None, strength=None)
    gram = _gram(stages, engines, replace(plain, guidance_rescale=0))
    return Shortcut.of(calls, gram[leg.steps][:, leg.steps], responses)


def _gram(stages: Stages, engines: Mapping[str, Engine], image: ImageSettings) -> torch.Tensor:
    checkpoint, components, tokenizers = stages.checkpoint, stages.components, stages.tokenizers
    prompts = stages.effort.prompts[: stages.effort.probes]

    def make(_folder: Path) -> Json:
        log.info("Finding where --fast should call the UNet, once for these steps and this size")
        runs, total = [], len(prompts) * len(scheduler.timesteps)
        with stages.clock.stage("fast"), progress_bar("Following whole runs", total) as bar:
            for seed, prompt in enumerate(prompts, FIRST_SEED):
                # Every row is the same run, so that the batch size does not change the result.
                rows, seeds = [tokenizers(prompt)] * image.batch_size, [seed] * image.batch_size
                canvas = trial_canvas(checkpoint, image, [seed], stages.effort.images)
                batch = Batch(image, rows, tokenizers.negative(), seeds, canvas)
                legs = [Leg.whole(stages.scheduler(image))]
                steps = Denoising(components, engines, Embeddings(), batch, legs)
                runs.append(gram_of(prediction[0] for _, prediction in counted(steps, bar)))
        gram = torch.stack(runs).mean(0)
        require_finite(components["unet"], stages.precision("unet"), {"gram": gram})
        return {"gram": gram.tolist()}

    scheduler = stages.scheduler(image)
    denoisers = [n for n, own in components.items() if own.kind in DENOISERS and n != "refiner"]
    names = (*TEXT_ENCODERS, *denoisers)
    inputs = {
        "graphs": [stages.graph_key(name, stages.shapes(name, image)) for name in names],
        "backend": [stages.backend_name, stages.floats("unet")],
        "scheduler": [stages.digest("scheduler"), sampler_name(scheduler), image.steps],
        "image": [image.height, image.width, image.guidance_scale, image.timestep_spacing],
        "prompts": [image.chunks, *map(fingerprint, prompts)],
    }
    found = stages.store.obtain("references", "fast", inputs, make)
    return torch.tensor(found.details["gram"], dtype=torch.float64)
