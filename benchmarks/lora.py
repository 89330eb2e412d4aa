"""What LoRAs cost, as Markdown.

`speed` merges a random one into a full-size model, and needs Linux and 15 GB of disk. `quality`
trains one on the demo model, and needs peft. `refit` needs TensorRT and a GPU.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import torch
from diffusers import DDPMScheduler, StableDiffusionXLPipeline
from PIL import ImageOps
from PIL.Image import Image
from safetensors.torch import save_file

from bytefusion import Pipeline
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.stored import Stored
from bytefusion.workflows.scores import psnr

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "scripts"))
from demo_model import scenes  # noqa: E402
from demo_model.score import HELD_OUT  # noqa: E402

RANK = 32
PREFIXES = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
LINEARS = re.compile(r"\.(attn[12]|ff|self_attn|mlp)\.")


def random_lora(model: str, folder: Path) -> Path:
    """On every attention and feed-forward linear of the UNet and both text encoders."""
    torch.manual_seed(0)
    parts, tensors = open_checkpoint(model).parts, {}
    for network, prefix in PREFIXES.items():
        for name, shape in Stored(parts[network]).shapes.items():
            if len(shape) == 2 and LINEARS.search(name):
                stem = f"{prefix}_{name.removesuffix('.weight').replace('.', '_')}"
                tensors[f"{stem}.lora_down.weight"] = 0.02 * torch.randn(RANK, shape[1]).half()
                tensors[f"{stem}.lora_up.weight"] = 0.02 * torch.randn(shape[0], RANK).half()
                tensors[f"{stem}.alpha"] = torch.tensor(RANK / 2)
    save_file(tensors, path := folder / "random.safetensors")
    return path


def trained_lora(folder: Path, steps: int = 120, batch: int = 6, model: Path = DEMO) -> Path:
    """Teaches the demo model to draw in two tones, navy and amber, whatever the prompt says."""
    from peft import LoraConfig, get_peft_model_state_dict

    torch.manual_seed(0)
    rng = random.Random(0)
    pipe = StableDiffusionXLPipeline.from_pretrained(model, dtype=torch.float)
    chosen = rng.sample([scene for scene in scenes.SCENES if not scene.held_out], 64)
    greys = (scenes.draw(scene, "large", 128, 128, rng).convert("L") for scene in chosen)
    pixels = pipe.image_processor.preprocess([ImageOps.colorize(x, "navy", "gold") for x in greys])
    with torch.no_grad():
        latents = pipe.vae.encode(pixels).latent_dist.mean * pipe.vae.config.scaling_factor
        text, _, pooled, _ = pipe.encode_prompt([scene.prompt() for scene in chosen])
    layers = r".*\.(to_[qkv]|to_out\.0|net\.0\.proj|net\.2|conv[12])"
    pipe.unet.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=layers))
    optimizer = torch.optim.Adam([p for p in pipe.unet.parameters() if p.requires_grad], 2e-3)
    scheduler = DDPMScheduler.from_config(pipe.scheduler.config)
    sizes = torch.tensor([[128, 128, 0, 0, 128, 128]] * batch)
    for _ in range(steps):
        picks, times = torch.randint(len(chosen), (batch,)), torch.randint(1000, (batch,))
        clean, told = latents[picks], torch.rand(batch, 1) > 0.1
        noise, added = torch.randn_like(clean), {"text_embeds": pooled[picks] * told}
        noisy, prompt = scheduler.add_noise(clean, noise, times), text[picks] * told[..., None]
        found = pipe.unet(
            noisy, times, prompt, added_cond_kwargs=added | {"time_ids": sizes}
        ).sample
        optimizer.zero_grad()
        (found - scheduler.get_velocity(clean, noise, times)).square().mean().backward()
        optimizer.step()
    pipe.save_lora_weights(folder / "two-tone", get_peft_model_state_dict(pipe.unet))
    return folder / "two-tone"


def speed(args: argparse.Namespace) -> None:
    lora, cache = random_lora(args.model, args.folder), args.folder / "cache"
    common = ["--model", args.model, "--cache-dir", cache, "--vae-precision", "fp32"]
    common += ["--backend", "tensorrt-rtx", "--target", "sm89"]
    print("| Format | Run | Seconds | CPU seconds | Peak GB |\n|---|---|--:|--:|--:|")
    for precision in args.precisions:
        words = [ROOT / "cli.py", "export", f"--{precision}", *common]
        if args.statistics and precision in ("int8", "fp8"):
            words += ["--statistics", args.statistics]
        runs = {  # with their options, and whether the cache has no ONNX files at their start
            "LoRA, with no plain export cached": (["--lora", lora], True),
            "No LoRA": ([], True),
            "LoRA": (["--lora", lora], False),
            "The same LoRA again": (["--lora", lora], False),
        }
        for title, (more, cold) in runs.items():
            if cold:
                shutil.rmtree(cache / "onnx", ignore_errors=True)
            started = time.perf_counter()
            process = subprocess.Popen([sys.executable, *words, *more], stdout=sys.stderr)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{title} failed")
            wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
            figures = f"{wall:.0f} | {cpu:.0f} | {usage.ru_maxrss * 1024 / 1e9:.1f}"
            print(f"| {precision.upper()} | {title} | {figures} |", flush=True)
        shutil.rmtree(cache / "onnx")


def quality(args: argparse.Namespace) -> None:
    lora, prompts = trained_lora(args.folder), [scene.prompt() for scene in HELD_OUT[::3]]

    def draw(precision: str, **options: object) -> list[Image]:
        options |= {"backend": "onnxruntime", "device": "cpu", "cache_dir": args.folder / "cache"}
        return Pipeline.load("demo", precision=precision, **options)(prompts, seed=5000).images

    def score(images: list[Image], exact: list[Image]) -> str:
        each = [psnr(*pair) for pair in zip(exact, images, strict=True)]
        return f"{fmean(each):.1f} (worst {min(each):.1f})"

    plain, styled = draw("fp32"), draw("fp32", loras=lora)
    print(f"{len(prompts)} scenes. The LoRA moves FP32's images to {score(styled, plain)} dB.\n")
    print("| Format | No LoRA | Statistics reused | `--calibrate-loras` |\n|---|--:|--:|--:|")
    for precision in ("int8", "fp8"):
        cells = [score(draw(precision), plain)] + [
            score(draw(precision, loras=lora, calibrate_loras=anew), styled)
            for anew in (False, True)
        ]
        print(f"| {precision.upper()} | {' | '.join(cells)} |", flush=True)


def refit(args: argparse.Namespace) -> None:
    lora = random_lora(args.model, args.folder)
    print("| Format | `--refit` | ms an image | New LoRA, s | Cached LoRA, s |")
    print("|---|---|--:|--:|--:|")
    for precision in args.precisions:
        for refittable in (False, True):
            options = {"precision": precision, "refit": refittable, "statistics": args.statistics}
            pipe = Pipeline.load(args.model, cache_dir=args.folder / "cache", **options)
            drawn = pipe("a red circle", num_warmup_runs=1).latency
            cells = [precision.upper(), str(refittable), f"{sum(m.ms for m in drawn.modules):.0f}"]
            weights, seconds = [random.uniform(0.1, 0.2) for _ in range(2)], []
            for weight in (*weights, weights[0]):
                started = time.perf_counter()
                pipe.set_loras([(lora, weight)])
                seconds.append(f"{time.perf_counter() - started:.1f}")
            print(f"| {' | '.join(cells + seconds[1:])} |", flush=True)
            del pipe


def main() -> None:
    parts = {part.__name__: part for part in (speed, quality, refit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, help="for the LoRA and a cache of its own")
    parser.add_argument("--model", default="xl-1.0", help="such as benchmarks/checkpoint.py writes")
    parser.add_argument("--statistics", type=Path, help="the model's, to save calibrating")
    parser.add_argument("--precisions", nargs="+", default=["int8", "fp8", "fp16"])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    parts[args.part](args)


if __name__ == "__main__":
    main()
