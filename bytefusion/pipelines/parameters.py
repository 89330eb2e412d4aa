"""The settings that go into each PNG, under the names that WebUI tools know."""

from __future__ import annotations

import operator
from collections import Counter
from functools import reduce
from pathlib import Path

from bytefusion import __version__
from bytefusion.models.lora import lora_name
from bytefusion.pipelines.schedulers import REFINER_START, sampler_name
from bytefusion.pipelines.stages import Stages
from bytefusion.reports import png
from bytefusion.settings import ImageSettings
from bytefusion.values import several


def parameters(stages: Stages, prompt: str, image: ImageSettings, seed: int) -> str:
    """Files are named without their folders."""
    build, parts = stages.settings, stages.checkpoint.parts
    loras = reduce(operator.or_, (Counter(part.loras) for part in parts.values())).elements()
    switch = REFINER_START if image.refiner_start is None else image.refiner_start
    settings = {
        "Steps": image.steps,
        "Sampler": sampler_name(stages.scheduler(image)),
        "Timestep spacing": image.timestep_spacing,
        "CFG scale": f"{image.guidance_scale:.10g}",
        "CFG rescale": image.guidance_rescale or None,
        "Seed": seed,
        "Size": f"{image.width}x{image.height}",
        "Model": stages.checkpoint.name,
        "VAE": _names(build.vae),
        "LoRAs": " ".join(f"<lora:{lora_name(path)}:{weight:g}>" for path, weight in loras) or None,
        "Denoising strength": None if image.input_image is None else image.share,
        "ControlNets": _names(build.controlnet),
        "ControlNet scales": ", ".join(map(str, several(image.controlnet_scale))) or None,
        "Refiner": _names(build.refiner),
        "Refiner switch at": switch if "refiner" in parts else None,
        "Prompt 2": image.prompt_2,
        "Negative prompt 2": image.negative_prompt_2,
        "RNG": "CPU",
        "Precision": stages.precision("unet").name,
        "Quantization level": build.level and f"{build.level:g}",
        "Fast calls": image.fast_calls,
        "VAE tile": stages.tile_side if stages.tiled(image) else None,
        "Backend": stages.backend_name,
        "Version": f"bytefusion {__version__}",
    }
    used = {name: value for name, value in settings.items() if value is not None}
    return png.parameters(prompt, image.negative_prompt, used)


def _names(places: object) -> str | None:
    return ", ".join(Path(place).name for place in several(places)) or None
