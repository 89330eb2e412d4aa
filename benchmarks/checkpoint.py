"""Writes a full-size SDXL checkpoint: the true configs, seeded random weights and the real VAE.

It costs the time and memory of SDXL and draws only noise. Usage: checkpoint.py FOLDER [--offline]
"""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from bytefusion.models.checkpoint import DEMO

RANDOM_NOTE = "RANDOM.txt"
UNET = {
    "sample_size": 128,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (320, 640, 1280),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
VAE = {
    "sample_size": 1024,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "scaling_factor": 0.13025,
}


def clip(width: int, layers: int, activation: str) -> CLIPTextConfig:
    return CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        hidden_act=activation,
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
    )


def random_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """FP16 weights on the scale of PyTorch's own initialization."""
    weights, device = {}, "cuda" if torch.cuda.is_available() else "cpu"
    for name, like in module.state_dict().items():
        if like.ndim == 1:
            value = 0.02 * torch.randn(like.shape, device=device) + name.endswith("weight")
        else:
            bound = like[0].numel() ** -0.5
            value = torch.empty(like.shape, device=device).uniform_(-bound, bound)
        weights[name] = value.half().cpu()
    return weights


def write(folder: Path, offline: bool = False) -> None:
    """Offline, the VAE is random too, unless it was downloaded before."""
    torch.manual_seed(0)
    with torch.device("meta"):
        unet = UNet2DConditionModel(**UNET)
        encoders = {
            "text_encoder": CLIPTextModel(clip(768, 12, "quick_gelu")),
            "text_encoder_2": CLIPTextModelWithProjection(clip(1280, 32, "gelu")),
        }
    unet.save_config(folder / "unet")
    save_file(random_weights(unet), folder / "unet" / "diffusion_pytorch_model.safetensors")
    for name, encoder in encoders.items():
        encoder.config.save_pretrained(folder / name)
        # Named as in published checkpoints, which the peers expect.
        prefix = "text_model." if name == "text_encoder" else ""
        weights = {prefix + key: value for key, value in random_weights(encoder).items()}
        save_file(weights, folder / name / "model.safetensors", {"format": "pt"})
    write_vae(folder / "vae", offline)
    # Any tokenizer serves random weights. The schedule is SDXL's but for what it predicts.
    for name in ("tokenizer", "tokenizer_2", "scheduler"):
        shutil.copytree(DEMO / name, folder / name, dirs_exist_ok=True)
    schedule = folder / "scheduler" / "scheduler_config.json"
    schedule.write_text(
        json.dumps(json.loads(schedule.read_text()) | {"prediction_type": "epsilon"})
    )
    shutil.copyfile(DEMO / "model_index.json", folder / "model_index.json")


def write_vae(folder: Path, offline: bool) -> None:
    folder.mkdir(exist_ok=True)
    weights = "diffusion_pytorch_model.safetensors"
    try:
        for name in ("config.json", weights):
            source = hf_hub_download("stabilityai/sdxl-vae", name, local_files_only=offline)
            shutil.copyfile(source, folder / name)
    except LocalEntryNotFoundError:
        if not offline:
            raise
        with torch.device("meta"):
            vae = AutoencoderKL(**VAE)
        vae.save_config(folder)
        save_file(random_weights(vae), folder / weights)
        (folder / RANDOM_NOTE).write_text("These weights are random.\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]), offline="--offline" in sys.argv[2:])
