"""Where denoising starts: from noise, or from a picture with some of it added."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bytefusion.models.components import Component, Engine, unet_latents
from bytefusion.pipelines.canvas import Canvas
from bytefusion.pipelines.schedulers import Leg
from bytefusion.settings import ImageSettings


@dataclass(frozen=True)
class Start:
    latents: Tensor
    known: Tensor | None = None  # the five further channels that an inpainting UNet reads
    kept: tuple[Tensor, Tensor, Tensor] | None = None  # the mask, the picture's latents, the noise

    def restored(self, latents: Tensor, scheduler: Any, index: int) -> Tensor:
        """With the picture put back outside the mask, as noisy as it is after this step."""
        if self.kept is None:
            return latents
        mask, picture, noise = self.kept
        if len(following := scheduler.timesteps[index + 1 : index + 2]):
            picture = scheduler.add_noise(picture, noise, following)
        return picture.lerp(latents, mask)


def start_of(
    encoder: Component,
    engine: Engine | None,
    canvas: Canvas,
    image: ImageSettings,
    leg: Leg,
    generators: Sequence[torch.Generator],
    device: torch.device,
) -> Start:
    """Noise is drawn on the CPU, in diffusers' order, so that a seed gives the same image."""
    scale, scheduler = encoder.checkpoint.pixels_per_latent, leg.scheduler
    size = image.height // scale, image.width // scale

    def noise() -> Tensor:
        return torch.cat([torch.randn(1, 4, *size, generator=g) for g in generators]).to(device)

    def sampled(pictures: Tensor) -> Tensor:
        assert engine is not None
        each = [engine({"image": one[None].to(device)}) for one in pictures]
        mean, spread = (torch.cat([row[name] for row in each]) for name in encoder.outputs)
        return unet_latents(encoder, mean + (spread.clamp(-30, 20) / 2).exp() * noise())

    inpaints, mask = encoder.checkpoint.inpaints, canvas.mask
    picture = None if canvas.picture is None else 2 * canvas.picture - 1
    if inpaints and mask is None:  # such a UNet draws whole images by repainting everything
        mask = torch.ones(1, 1, image.height, image.width)
    from_noise = picture is None or (mask is not None and image.share == 1)
    clean = None if picture is None or (inpaints and from_noise) else sampled(picture)
    added = noise()
    if clean is None or from_noise:
        latents = added * scheduler.init_noise_sigma
    elif len(first := scheduler.timesteps[leg.steps.start :][:1]):
        latents = scheduler.add_noise(clean, added, first.repeat(len(added)))
    else:
        latents = clean
    if mask is None:
        return Start(latents)
    small = F.interpolate(mask, size).to(device).expand(len(added), -1, -1, -1)
    if inpaints:
        rest = torch.zeros_like(mask).expand(-1, 3, -1, -1) if picture is None else picture
        return Start(latents, known=torch.cat([small, sampled(rest * (1 - mask))], 1))
    noise()  # diffusers also samples the masked picture, which this UNet never reads
    assert clean is not None
    return Start(latents, kept=(small, clean, added))
