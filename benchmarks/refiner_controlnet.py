"""Builds a full-size refiner and ControlNet, with random weights, as TensorRT-RTX engines.

MODEL is from checkpoint.py. Each engine is built in a process of its own. Prints Markdown.
"""

from __future__ import annotations

import argparse
import json
import resource
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from safetensors.torch import save_file

from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from checkpoint import UNET, random_weights

PLAIN, CROSS = "{}Block2D", "CrossAttn{}Block2D"
REFINER = UNET | {
    "down_block_types": [name.format("Down") for name in (PLAIN, CROSS, CROSS, PLAIN)],
    "up_block_types": [name.format("Up") for name in (PLAIN, CROSS, CROSS, PLAIN)],
    "block_out_channels": (384, 768, 1536, 1536),
    "transformer_layers_per_block": 4,
    "attention_head_dim": (6, 12, 24, 24),
    "cross_attention_dim": 1280,
    "projection_class_embeddings_input_dim": 2560,
}


def write(model: Path, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device("meta"):
        networks = {
            "controlnet": ControlNetModel.from_config(UNET),
            "refiner/unet": UNet2DConditionModel(**REFINER),
        }
    for name, network in networks.items():
        network.save_config(folder / name)
        save_file(random_weights(network), folder / name / "diffusion_pytorch_model.safetensors")
    for name in ("text_encoder_2", "tokenizer_2", "scheduler", "vae"):
        shutil.copytree(model / name, folder / "refiner" / name)
    index = {"force_zeros_for_empty_prompt": False, "text_encoder": [None, None]}
    (folder / "refiner" / "model_index.json").write_text(json.dumps(index))


def build(model: Path, folder: Path, name: str, precision: str) -> str:
    little = {} if precision == "fp16" else {"calibration_size": 1, "calibration_steps": 2}
    settings = BuildSettings(
        backend="tensorrt-rtx",
        target="sm89",
        precision=precision,
        refiner=folder / "refiner",
        controlnet=folder / "controlnet",
        cache_dir=folder / "cache",
        **little,
    )
    stages = Stages(model, settings, running=False)
    shapes = stages.shapes(name, stages.checkpoint.image_settings())
    engine = stages.engine(name, shapes)
    kernels, peak = engine.details["kernels"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cells = (
        stages.components[name].label,
        precision.upper(),
        f"{kernels['total'] - kernels['per_prompt']:,}",
        f"{kernels['eight_bit']:,}",
        *(f"{size / 1e9:.2f}" for size in (kernels["weight_bytes"], kernels["scratch_bytes"])),
        f"{peak * 1024 / 1e9:.1f}",
    )
    for made in (stages.onnx(name, shapes), engine):
        stages.store.discard(made.folder)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="for 9 GB of weights, and the cache")
    parser.add_argument("--components", nargs="+", default=["controlnet", "unet", "refiner"])
    parser.add_argument("--formats", nargs="+", default=["int8"])
    args = parser.parse_args()
    print(
        "| Engine | Format | Kernels a step | 8-bit | Weights, GB | Scratch, GB | Host peak, GB |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        if not (args.folder / "refiner" / "model_index.json").exists():
            pool.submit(write, args.model, args.folder).result()
        for name in args.components:
            for precision in args.formats:
                print(pool.submit(build, args.model, args.folder, name, precision).result())


if __name__ == "__main__":
    main()
