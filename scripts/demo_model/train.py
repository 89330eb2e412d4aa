"""Trains the demo model from nothing: `cd scripts && python -m demo_model.train OUTPUT`."""

from __future__ import annotations

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, StableDiffusionXLPipeline, UNet2DConditionModel
from PIL import Image
from torch import Tensor, nn

from demo_model import networks
from demo_model.fitting import fit
from demo_model.scenes import COLOURS, SCENES, SHAPES, SIZES, TEMPLATES, Scene, draw

SEEN = [scene for scene in SCENES if not scene.held_out]
CAPTIONS = [(s, size, form) for s in SEEN for size in ("", *SIZES) for form in TEMPLATES]
# Pictures per (width, height). The few at other sizes keep those sizes sensible.
DATASET = {(128, 128): 10000, (168, 104): 400, (104, 168): 400, (192, 192): 200}
rng = random.Random(0)


@dataclass(frozen=True)
class Phase:
    steps: int
    lr: float
    batch_size: int
    sharpening: bool = False  # exact shapes on a grid, after colours and rough shapes anywhere
    thin_share: int = 1  # how much more often the two shapes with thin arms are shown


PHASES = (Phase(4500, 2e-3, 24), Phase(1300, 1.2e-3, 24, True), Phase(1100, 8e-4, 16, True, 4))


def as_batch(pictures: list[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1


def train_vae(steps: int) -> AutoencoderKL:
    vae = networks.vae()

    def picture(side: int) -> Image.Image:
        whole = draw(rng.choice(SCENES), rng.choice([*SIZES]), 128, 128, rng)
        margin = 8 if side < 128 else 0
        left, top = (rng.randint(margin, 128 - side - margin) for _ in range(2))
        return whole.crop((left, top, left + side, top + side))

    def loss_at(step: int) -> Tensor:
        # Crops teach edges cheaply; the norms must end on the statistics of whole pictures.
        side, count = (48, 12) if step < 0.7 * steps else (128, 3)
        pixels = as_batch([picture(side) for _ in range(count)])
        latents = vae.encode(pixels).latent_dist
        mean = latents.mean
        # Noise teaches the decoder to draw clean edges from the UNet's imperfect latents.
        noise = torch.randn_like(mean) * torch.rand(count, 1, 1, 1) * 0.15
        error = vae.decode(mean + noise).sample - pixels
        # Flat areas should have latents as plain as their colour, which the UNet learns quickly.
        plain = F.mse_loss(mean, F.pad(1.5 * F.avg_pool2d(pixels, 8), (0, 0, 0, 0, 0, 1)))
        narrow = (latents.logvar + 10).square().mean()
        return error.abs().mean() + 2 * error.square().mean() + 0.05 * plain + 1e-4 * narrow

    fit("vae", vae, loss_at, steps, lr=2e-3)
    return vae


def train_text_encoders(steps: int) -> tuple[nn.Module, nn.Module]:
    """Teach both encoders to tell a caption's shape, colours and size."""
    first, second = networks.text_encoders()
    heads = nn.ModuleList([nn.Linear(32, 32), nn.Linear(64, 32), nn.Linear(64, 32)])
    tokenizer, _ = networks.tokenizers()
    colours, sizes = [*COLOURS], ["", *SIZES]

    def loss_at(step: int) -> Tensor:
        captions = rng.sample(CAPTIONS, 64)
        prompts = [scene.prompt(size, form) for scene, size, form in captions]
        ids = tokenizer(prompts, padding=True, return_tensors="pt").input_ids
        labels = [
            (SHAPES.index(s.shape), *map(colours.index, (s.colour, s.background)), sizes.index(z))
            for s, z, _ in captions
        ]
        outputs = [encoder(ids, output_hidden_states=True) for encoder in (first, second)]
        features = [o.hidden_states[-2][range(64), ids.argmax(1)] for o in outputs]
        features.append(outputs[1].text_embeds)
        logits = torch.cat([head(f) for head, f in zip(heads, features, strict=True)])
        targets = torch.tensor(labels).repeat(3, 1).flatten()
        return F.cross_entropy(logits.view(-1, 8), targets, label_smoothing=0.1)

    fit("text encoders", nn.ModuleList([first, second, heads]), loss_at, steps, lr=3e-3)
    return first, second


def encode_captions(pipe: StableDiffusionXLPipeline) -> tuple[Tensor, Tensor]:
    parts = []
    for start in range(0, len(CAPTIONS), 256):
        prompts = [scene.prompt(size, form) for scene, size, form in CAPTIONS[start : start + 256]]
        parts.append(pipe.encode_prompt(prompts, do_classifier_free_guidance=False))
    return torch.cat([part[0] for part in parts]), torch.cat([part[2] for part in parts])


def encode_pictures(
    vae: AutoencoderKL, size: tuple[int, int], count: int, phase: Phase
) -> tuple[Tensor, list[tuple[Scene, str]]]:
    shares = [phase.thin_share if scene.shape in ("star", "cross") else 1 for scene in SEEN]
    subjects = [(scene, rng.choice([*SIZES])) for scene in rng.choices(SEEN, shares, k=count)]
    latents = []
    for start in range(0, count, 16):
        chunk = subjects[start : start + 16]
        pixels = as_batch([draw(*subject, *size, rng, phase.sharpening) for subject in chunk])
        latents.append(vae.encode(pixels).latent_dist.mean)
    return torch.cat(latents), subjects


def train_unet(
    pipe: StableDiffusionXLPipeline, phase: Phase, image_counts: dict[tuple[int, int], int]
) -> None:
    sharpening = phase.sharpening
    unet: UNet2DConditionModel = pipe.unet.requires_grad_(True)
    states, pooled = encode_captions(pipe)
    rows = {caption: row for row, caption in enumerate(CAPTIONS)}
    data = {
        size: encode_pictures(pipe.vae, size, count // 3 if sharpening else count, phase)
        for size, count in image_counts.items()
    }
    if not sharpening:
        pipe.vae.register_to_config(scaling_factor=round(1 / data[128, 128][0].std().item(), 4))
    scaling = pipe.vae.config.scaling_factor

    def loss_at(step: int) -> Tensor:
        (size,) = rng.choices([*image_counts], [*image_counts.values()])
        latents, subjects = data[size]
        count = phase.batch_size * 128 * 128 // (size[0] * size[1])
        picks = rng.sample(range(len(subjects)), count)
        captions = [
            rows[scene, rng.choice(["", named]), rng.choice(TEMPLATES)]
            for scene, named in (subjects[pick] for pick in picks)
        ]
        # A tenth is unconditional. Another tenth loses the pooled text, so cross-attention learns.
        chance = torch.rand(count, 1)
        sizes = torch.randint(64, 1024, (count, 2)).where(chance < 0.5, torch.tensor(size[::-1]))
        added = {
            "text_embeds": pooled[captions] * (chance > 0.2),
            "time_ids": torch.cat([sizes, torch.zeros(count, 2), sizes], 1),
        }
        clean = latents[picks] * scaling
        # An offset in the noise teaches the UNet to undo the colour drift of strong guidance.
        noise = torch.randn_like(clean) + 0.15 * torch.randn(count, 4, 1, 1)
        timesteps = ((torch.arange(count) + torch.rand(count)) / count).pow(0.8).mul(999).long()
        alpha = pipe.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        signal, spread = alpha.sqrt(), (1 - alpha).sqrt()
        context = states[captions] * (chance > 0.1)[..., None]
        noisy = signal * clean + spread * noise
        velocity = unet(noisy, timesteps, context, added_cond_kwargs=added).sample
        error = (velocity - (signal * noise - spread * clean)).square()
        # Colour and layout are settled under heavy noise, and edges under moderate noise.
        weight = (1.2 - spread.square()).clamp(max=0.6) if sharpening else spread.square()
        return (error * weight.clamp(min=0.1)).mean()

    fit("unet", unet, loss_at, phase.steps, phase.lr)


def save(pipe: StableDiffusionXLPipeline, folder: Path) -> None:
    pipe.to(torch.float16).save_pretrained(folder)
    for name in ("tokenizer", "tokenizer_2"):  # SDXL ships vocab.json and merges.txt
        getattr(pipe, name).backend_tokenizer.model.save(str(folder / name))
        (folder / name / "tokenizer.json").unlink()
    captions = random.Random(1).sample(CAPTIONS, 128)
    card = {
        "steps": 20,
        "guidance_scale": 2.0,
        "prompt": "a large yellow star on blue",
        "words": networks.WORDS,
        "calibration_prompts": [scene.prompt(size, form) for scene, size, form in captions],
        "comparison_prompts": [scene.prompt() for scene in SCENES if scene.held_out][::4],
    }
    (folder / "bytefusion.json").write_text(json.dumps(card, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    vae, encoders = train_vae(5500), train_text_encoders(250)
    pipe = StableDiffusionXLPipeline(
        vae, *encoders, *networks.tokenizers(), networks.unet(), networks.scheduler()
    )
    for phase in PHASES:
        train_unet(pipe, phase, DATASET)
    save(pipe, args.output)


if __name__ == "__main__":
    main()
