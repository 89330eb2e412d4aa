"""The pictures that a drawing starts from or follows: a user's, or made up for measuring."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from bytefusion.calibration import pictures
from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.pictures import read_mask, read_picture, size_of
from bytefusion.settings import ImageSettings, Picture
from bytefusion.values import several


@dataclass(frozen=True)
class Canvas:
    """Each tensor has one row for the whole batch, or one for each image. Values are 0 to 1."""

    picture: Tensor | None = None
    mask: Tensor | None = None  # 1 where it is repainted
    controls: Sequence[tuple[Tensor, float]] = ()  # each ControlNet's picture and scale


def canvas_of(checkpoint: Checkpoint, image: ImageSettings) -> Canvas:
    size, picture, mask = (image.width, image.height), None, None
    if image.input_image is not None:
        input_image = read_picture(image.input_image, "--input-image", size, "white")
        picture = _tensor(input_image)
        if image.mask is not None:
            _require_one_shape(image.input_image, image.mask)
            mask = _tensor(read_mask(image.mask, size, input_image))
            scale = checkpoint.pixels_per_latent
            if not mask[..., ::scale, ::scale].any():
                raise BytefusionError(
                    f"--mask is too thin to repaint anything at {image.width}x{image.height}. "
                    f"Make its strokes {scale} pixels wide or more."
                )
    controls = [
        (_tensor(read_picture(source, "--control-image", size, "black")), scale)
        for source, scale in controls_of(checkpoint, image)
    ]
    return Canvas(picture, mask, controls)


def controls_of(checkpoint: Checkpoint, image: ImageSettings) -> list[tuple[Picture, float]]:
    """Each ControlNet's picture and scale."""
    count, sources = len(checkpoint.controlnets), several(image.control_image)
    scales = several(image.controlnet_scale)
    if len(sources) != count or len(scales) not in (0, count, min(count, 1)):
        raise BytefusionError(
            "Each --controlnet takes one --control-image, in the same order, and one "
            f"--controlnet-scale unless one serves them all. There are {count} ControlNets, "
            f"{len(sources)} images and {len(scales)} scales."
        )
    return list(zip(sources, (scales or [1]) * count, strict=False))


def trial_canvas(
    checkpoint: Checkpoint, image: ImageSettings, seeds: Sequence[int], own: Sequence[Path]
) -> Canvas:
    """For runs of our own, with the user's `own` pictures or synthetic ones."""
    size = image.width, image.height

    def rows(synthetic: pictures.Maker, background: str) -> Tensor:
        if own:
            paths = (own[seed % len(own)] for seed in seeds)
            read = (read_picture(path, "--calibration-images", size, background) for path in paths)
            return torch.cat([*map(_tensor, read)])
        return made_up(synthetic)

    def made_up(make: pictures.Maker) -> Tensor:
        return torch.cat([pictures.sized(make, image.height, image.width, seed) for seed in seeds])

    count = len(checkpoint.controlnets)
    controls = [(rows(pictures.hint, "black"), 1 / count)] * count if count else []
    if not checkpoint.inpaints:
        return Canvas(controls=controls)
    picture = rows(lambda side, seed: pictures.dead_leaves(side, seed) / 2 + 0.5, "white")
    return Canvas(picture, made_up(pictures.hole), controls)


def _require_one_shape(picture: Picture, mask: Picture) -> None:
    (width, height), own = size_of(picture, "--input-image"), size_of(mask, "--mask")
    if abs(width * own[1] / (height * own[0]) - 1) > 0.05:
        raise BytefusionError(
            f"--mask is {own[0]}x{own[1]} and --input-image is {width}x{height}, so they do not "
            "line up. Give the mask the picture's proportions."
        )


def _tensor(picture: Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)[None] / 255
