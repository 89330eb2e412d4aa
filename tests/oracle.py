"""Stock diffusers, and how far a picture is from its picture."""

from functools import cache

import diffusers
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from bytefusion.models.checkpoint import DEMO

PROMPT = "a large red heart on white"
SCHEDULERS = {
    "Euler": (diffusers.EulerDiscreteScheduler, {}),
    "EulerA": (diffusers.EulerAncestralDiscreteScheduler, {}),
    "DDIM": (diffusers.DDIMScheduler, {}),
    "DDPM": (diffusers.DDPMScheduler, {}),
    "PNDM": (diffusers.PNDMScheduler, {}),
    "LMSD": (diffusers.LMSDiscreteScheduler, {}),
    "UniPC": (diffusers.UniPCMultistepScheduler, {}),
    "LCM": (diffusers.LCMScheduler, {}),
    "DPM++ 2M": (diffusers.DPMSolverMultistepScheduler, {}),
    "DPM++ 2M Karras": (diffusers.DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
}


@cache
def _stock(folder):
    pipe = diffusers.StableDiffusionXLPipeline.from_pretrained(folder, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe, pipe.scheduler


@cache
def stock_images(
    prompt=PROMPT,
    folder=DEMO,
    *,
    steps,
    guidance_scale=2,
    scheduler=None,
    seed=0,
    batch_size=1,
    **rest,
):
    pipe, own = _stock(folder)
    kind, overrides = SCHEDULERS.get(scheduler, (type(own), {}))
    pipe.scheduler = kind.from_config(own.config, **overrides)
    return pipe(
        prompt,
        num_inference_steps=steps,
        guidance_scale=guidance_scale,
        num_images_per_prompt=batch_size,
        generator=[torch.Generator("cpu").manual_seed(seed + i) for i in range(batch_size)],
        **rest,
    ).images


def psnr(first, second):
    assert first.size == second.size
    error = np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-10))


def assert_alike(ours, theirs, decibels):
    scores = [round(psnr(a, b), 1) for a, b in zip(ours, theirs, strict=True)]
    assert min(scores) >= decibels, f"PSNR {scores}, wanted {decibels}"


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def scale_weights(model, folder, factors):
    """Multiply named tensors of a model folder, in FP32."""
    (path,) = (model / folder).glob("*.safetensors")
    weights = {name: value.float() for name, value in load_file(path).items()}
    for name, factor in factors.items():
        weights[name] = weights[name] * factor
    save_file(weights, path, {"format": "pt"})
