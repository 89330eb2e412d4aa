"""How far one image is from another."""

from __future__ import annotations

import logging
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from bytefusion.errors import BytefusionError
from bytefusion.settings import PERCEPTUAL_MODEL, Place

log = logging.getLogger(__name__)

IDENTICAL_PSNR = 100.0
_IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def psnr(first: Image, second: Image) -> float:
    error = (_pixels(first) - _pixels(second)).square().mean().item()
    return min(-10 * math.log10(error), IDENTICAL_PSNR) if error else IDENTICAL_PSNR


def ssim(first: Image, second: Image) -> float:
    """Wang et al., 2004: a Gaussian window of 11 pixels, on each colour."""
    x, y = _pixels(first).double(), _pixels(second).double()
    size = min(11, *first.size)
    window = (-((torch.arange(size) - (size - 1) / 2) ** 2) / (2 * 1.5**2)).double().softmax(0)

    def blurred(plane: Tensor) -> Tensor:
        for axis in (1, 2):
            length = plane.shape[axis] - size + 1
            total = torch.zeros_like(plane.narrow(axis, 0, length))
            for shift, weight in enumerate(window.tolist()):
                total.add_(plane.narrow(axis, shift, length), alpha=weight)
            plane = total
        return plane

    mean_x, mean_y = blurred(x), blurred(y)
    cross, power = 2 * mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (cross + 0.01**2) / (power + 0.01**2)
    structure = (blurred(2 * x * y) - cross + 0.03**2) / (blurred(x**2 + y**2) - power + 0.03**2)
    return float((luminance * structure).mean())


class Perceptual:
    """One minus the mean cosine similarity of DINOv2's features, patch by patch."""

    def __init__(self, model: Place = PERCEPTUAL_MODEL) -> None:
        from transformers import Dinov2Model
        from transformers.utils.logging import set_tqdm_hook

        def load(local: bool) -> Any:
            return Dinov2Model.from_pretrained(
                model, local_files_only=local, use_safetensors=True, output_loading_info=True
            )

        hook = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        try:
            try:
                self._model, found = load(local=True)
            except OSError:
                if not isinstance(model, str) or model.startswith((".", "/", "~")):
                    raise OSError("there is no such model folder") from None
                log.info("Downloading %s for the perceptual distance", model)
                self._model, found = load(local=False)
            if found["missing_keys"]:
                raise ValueError("it is not a DINOv2 model")
        except Exception as error:  # the Hub client passes on whatever its HTTP library raises
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise BytefusionError(
                f"Cannot load {model} ({cause}). Give --perceptual-model a folder that holds "
                f"{PERCEPTUAL_MODEL}, or `none` to go without that score."
            ) from error
        finally:
            set_tqdm_hook(hook)

    @torch.no_grad()
    def __call__(self, first: Image, second: Image) -> float:
        # Whole patches, and a longer side between the two sizes that it was trained at.
        patch, longer = self._model.config.patch_size, max(first.size)
        zoom = min(max(longer, 224), 518) / longer
        size = [patch * max(round(side * zoom / patch), 1) for side in first.size[::-1]]
        pair = torch.stack([_pixels(first), _pixels(second)])
        pair = F.interpolate(pair, size, mode="bicubic", antialias=True)
        patches = self._model((pair - _IMAGENET[0]) / _IMAGENET[1]).last_hidden_state[:, 1:]
        ours, theirs = F.normalize(patches, dim=-1)
        return float((ours - theirs).square().sum(-1).mean() / 2)


def _pixels(image: Image) -> Tensor:
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255
