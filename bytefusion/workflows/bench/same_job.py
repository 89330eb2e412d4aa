"""What stock diffusers must load to draw our job, and the jobs that it would not draw."""

from __future__ import annotations

from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.models.emphasis import weighted
from bytefusion.models.part import Part
from bytefusion.models.tokens import chunks_of
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import ImageSettings


def require_same_job(stages: Stages, prompt: str, image: ImageSettings) -> None:
    settings, checkpoint, tokenizers = stages.settings, stages.checkpoint, stages.tokenizers
    texts = [prompt, image.prompt_2]
    texts += [image.negative_prompt, image.negative_prompt_2] * image.guided
    files = [path for name in ("unet", "vae") for path in checkpoint.parts[name].weight_files]
    obstacles = {
        "--lora": settings.loras,
        "--refiner": settings.refiner,
        "a ControlNet that is not a folder": any(
            checkpoint.parts[name].original for name in checkpoint.controlnets
        ),
        "a ControlNet and --guidance-rescale": checkpoint.controlnets and image.guidance_rescale,
        "an inpainting UNet and no --mask": checkpoint.inpaints and image.mask is None,
        "a prompt with weights or escaped brackets": any(
            weighted(text)[0] != text for text in texts if text
        ),
        f"a long prompt (the limit is {tokenizers.length - 2} tokens)": any(
            chunks_of(tokenizers(text)) > 1 for text in texts if text
        ),
        # diffusers would hand it to torch.load.
        "a file whose .safetensors is not in lower case": any(
            path.suffix != ".safetensors" for path in files
        ),
    }
    if obstacle := next((what for what, present in obstacles.items() if present), None):
        raise BytefusionError(
            f"With {obstacle}, bench's stock diffusers pipeline would not draw the same image. "
            "Add --stock none to time only bytefusion."
        )


def sources(stages: Stages) -> dict[str, Any]:
    """The options of stock.py that say how the model and what goes with it are read."""
    parts = stages.checkpoint.parts
    vae = parts["vae"]
    other = {
        "place": vae.files[0] if vae.original else vae.files[0].parent,
        "variant": _variant(vae),
    }
    return {
        "configs": parts["tokenizer"].files[0].parents[1],
        "variant": _variant(parts["unet"]),
        "vae": None if stages.settings.vae is None else other,
        "controlnets": [
            {"place": parts[name].files[0].parent, "variant": _variant(parts[name])}
            for name in stages.checkpoint.controlnets
        ],
    }


def _variant(part: Part) -> str | None:
    return "fp16" if any(".fp16" in path.name for path in part.files) else None
