"""Trains a second model, to validate constants that were chosen on the demo model.

    cd scripts && python -m demo_model.train_validation OUTPUT

It shares the demo model's VAE and tokenizers. Its text encoders and its smaller UNet are trained
from a different seed, for a few minutes.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from diffusers import AutoencoderKL, StableDiffusionXLPipeline

from bytefusion.models.checkpoint import DEMO
from demo_model import networks, train

SEED = 1
UNET_OVERRIDES = {
    "block_out_channels": (32, 64, 64),
    "attention_head_dim": (1, 2, 2),
    "transformer_layers_per_block": 1,
    "layers_per_block": 1,
}
PHASE = train.Phase(steps=1000, lr=3e-3, batch_size=16)
IMAGE_COUNTS = {(128, 128): 1600}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    torch.manual_seed(SEED)
    train.rng.seed(SEED)
    vae = AutoencoderKL.from_pretrained(DEMO / "vae", dtype=torch.float32).requires_grad_(False)
    unet = networks.unet(**UNET_OVERRIDES)
    encoders = train.train_text_encoders(250)
    pipe = StableDiffusionXLPipeline(
        vae, *encoders, *networks.tokenizers(), unet, networks.scheduler()
    )
    train.train_unet(pipe, PHASE, IMAGE_COUNTS)
    train.save(pipe, args.output)


if __name__ == "__main__":
    main()
