"""SDXL's real VAE in FP16 and INT8, against FP32. Prints Markdown.

CPUs have no usable FP16, so PyTorch simulates it: the weights and every layer's output are rounded
to FP16, which overflows as a GPU would. INT8 runs as a real OpenVINO engine.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps
from skimage import data
from torch import Tensor

from bytefusion.engines.devices import CPU
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.components import Component, Engine, Shapes
from bytefusion.models.modules import TorchModule
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings

HALVES = ("vae_encoder", "vae_decoder")


def with_real_vae(model: Path) -> Path:
    """Swap SDXL's VAE into a model folder."""
    files = ["config.json", "diffusion_pytorch_model.safetensors"]
    real = snapshot_download("stabilityai/sdxl-vae", allow_patterns=files)
    shutil.rmtree(model / "vae")
    shutil.copytree(real, model / "vae")
    return model


def in_fp16(component: Component) -> Engine:
    def rounded(_layer: object, _inputs: object, output: object) -> object:
        return output.half().float() if isinstance(output, Tensor) else output

    engine = TorchModule(component, torch.float32, CPU)
    for layer in engine.module.half().float().modules():
        layer.register_forward_hook(rounded)
    return engine


def pictures(side: int) -> dict[str, list[Image.Image]]:
    size, noise = (side, side), np.random.default_rng(1).integers(0, 256, (side, side, 3), np.uint8)
    photographs = (data.astronaut(), data.coffee(), data.chelsea(), data.rocket())
    return {
        "Photographs": [ImageOps.fit(Image.fromarray(photo), size) for photo in photographs],
        "Flat colours": [Image.new("RGB", size, name) for name in ("white", "black", "red")],
        "Noise": [Image.fromarray(noise)],
    }


def decibels(expected: Tensor, actual: Tensor) -> float:
    """PSNR before rounding to 8 bits, which would hide how small these errors are."""
    error = (actual.clamp(-1, 1) - expected.clamp(-1, 1)).square().mean()
    return 10 * (2**2 / error).log10().item()


def measure(model: Path, side: int) -> None:
    def stages(**options: str) -> Stages:
        return Stages(model, BuildSettings(backend="openvino", **options))

    fp16, int8 = stages(precision="fp16"), stages(precision="fp32", vae_precision="int8")
    shapes = Shapes(1, side // 8, side // 8)
    encode, decode = (TorchModule(fp16.components[name], torch.float32, CPU) for name in HALVES)
    encode16, decode16 = (in_fp16(fp16.fitted(name)) for name in HALVES)
    decode8 = int8.load("vae_decoder", shapes, int8.engine("vae_decoder", shapes))
    print("Divisors:", *(fp16.fitted(name).stream_divisor for name in HALVES))
    print("| Worst PSNR, dB | FP16 encoder | FP16 decoder | INT8 decoder |\n|---|--:|--:|--:|")
    for kind, images in pictures(side).items():
        scores = []
        for image in images:
            pixels = {"image": torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1}
            latents, latents16 = ({"latents": half(pixels)["mean"]} for half in (encode, encode16))
            expected = decode(latents)["image"]
            outputs = decode(latents16), decode16(latents), decode8(latents)
            scores.append([decibels(expected, output["image"]) for output in outputs])
        cells = " | ".join(f"{score:.1f}" for score in np.min(scores, 0))
        print(f"| {kind} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=384)
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(DEMO, Path(folder, "model"))
        measure(with_real_vae(copy), parser.parse_args().side)
