"""An SDXL checkpoint on disk: its configs, its weights and the settings that suit it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bytefusion.models.part import Part
from bytefusion.pictures import size_of
from bytefusion.settings import (
    MAX_PIXELS,
    MAX_SIDE,
    MAX_STEPS,
    ImageSettings,
    chunks_for,
    given,
)
from bytefusion.values import ranges, several

DEMO = Path(__file__).parent / "demo"
ALIASES = {
    "xl-1.0": "stabilityai/stable-diffusion-xl-base-1.0",
    "xl-turbo": "stabilityai/sdxl-turbo",
}


@dataclass(frozen=True)
class Checkpoint:
    """`parts` are named as diffusers' folders are. Beside those there may be `controlnet`,
    `controlnet_2` and so on, and `refiner` with its `refiner_text_encoder`, `refiner_tokenizer`
    and `refiner_scheduler`.
    """

    name: str  # safe to publish: never a path
    root: Path  # its folder or its file
    parts: Mapping[str, Part]
    zero_negatives: frozenset[str]  # the UNets that read zeros where there is no negative prompt
    card: Mapping[str, Any]  # the optional bytefusion.json
    # The LoRA file that holds each textual inversion embedding, by its trigger word.
    bundled_embeddings: Mapping[str, Path] = field(default_factory=dict)

    @property
    def configs(self) -> dict[str, Mapping[str, Any]]:
        return {name: part.config for name, part in self.parts.items()}

    @property
    def controlnets(self) -> list[str]:
        return [name for name in self.parts if name.startswith("controlnet")]

    @property
    def inpaints(self) -> bool:
        """Whether the UNet also reads a mask and the masked picture."""
        return bool(self.parts["unet"].config.get("in_channels", 4) == 9)

    @property
    def pixels_per_latent(self) -> int:
        return 1 << (len(self.configs["vae"]["block_out_channels"]) - 1)

    @property
    def usual_prompt(self) -> str:
        return str(self.card.get("prompt", "a lighthouse at dusk"))

    def image_settings(self, **options: Any) -> ImageSettings:
        """`options`, with this model's defaults for those that are absent or None."""
        side = (self.configs["unet"].get("sample_size") or 128) * self.pixels_per_latent
        scheduler = self.configs["scheduler"]
        # A copy of SDXL-Turbo is known by its size and schedule, which no other SDXL has.
        turbo = self.name in ("xl-turbo", ALIASES["xl-turbo"]) or (
            side == 512
            and scheduler.get("_class_name") == "EulerAncestralDiscreteScheduler"
            and scheduler.get("timestep_spacing") == "trailing"
        )
        side, steps, guidance = (512, 1, 0.0) if turbo else (side, 30, 5.0)
        has_guidance_embedding = bool(self.configs["unet"].get("time_cond_proj_dim"))
        if has_guidance_embedding:
            steps, guidance = 4, 8.0
        defaults = {
            "height": side,
            "width": side,
            "steps": self.card.get("steps", steps),
            "guidance_scale": self.card.get("guidance_scale", guidance),
        }
        asked = given(ImageSettings, options)
        if size := _size_of_pictures(asked):
            defaults["width"], defaults["height"] = _fitted(*size, asked, side)
        image = ImageSettings(**defaults | asked, has_guidance_embedding=has_guidance_embedding)
        if "steps" not in asked and 0 < image.steps * image.share < 1:
            return replace(image, steps=min(math.ceil(1 / image.share), MAX_STEPS))
        return image

    def image_range(self, **options: Any) -> tuple[ImageSettings, ImageSettings, ImageSettings]:
        """The smallest, the usual and the largest, where sizes and batches are lists or ranges.

        The usual one is the nearest to this model's default among those that were asked for.
        """
        asked = {axis: options.pop(axis, None) for axis in ("height", "width", "batch_size")}
        chunks = chunks_for(options.pop("max_prompt_tokens", None))
        image = self.image_settings(**options)
        chosen: dict[str, Any] = {}
        for axis, sizes in asked.items():
            default = getattr(image, axis)
            items = ranges(f"--{axis.replace('_', '-')}", default if sizes is None else sizes)
            ends = [end for item in items for end in item]
            for end in ends:  # refuses a wrong one, wherever it is in the list
                self.image_settings(**{"height": 8, "width": 8, axis: end})
            within = (min(max(default, first), last) for first, last in items)
            nearest = min((abs(size - default), size) for size in within)[1]
            chosen[axis] = min(ends), nearest, max(ends)
        low, usual, high = (
            replace(image, **{axis: sizes[part] for axis, sizes in chosen.items()})
            for part in range(3)
        )
        return low, usual, replace(high, chunks=chunks)


def _size_of_pictures(asked: Mapping[str, Any]) -> tuple[int, int] | None:
    if "input_image" in asked:
        return size_of(asked["input_image"], "--input-image")
    controls = several(asked.get("control_image"))
    return size_of(controls[0], "--control-image") if controls else None


def _fitted(width: int, height: int, asked: Mapping[str, Any], usual_side: int) -> list[int]:
    """A picture's own size, scaled to the one side asked for, or to suit the model if too large."""
    scale = usual_side / math.sqrt(width * height) if width * height > MAX_PIXELS else 1
    scale = min(scale, MAX_SIDE / max(width, height))
    for axis, own in (("width", width), ("height", height)):
        if isinstance(asked.get(axis), int):
            scale = asked[axis] / own
    return [max(round(scale * side) // 8 * 8, 8) for side in (width, height)]
