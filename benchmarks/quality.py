"""Quality on the demo model's held-out scenes, through real engines. Prints Markdown."""

from __future__ import annotations

import argparse
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from diffusers import StableDiffusionXLPipeline
from PIL.Image import Image

from baseline import simulate
from bytefusion import Pipeline
from bytefusion.calibration.effort import FIRST_SEED
from bytefusion.engines.tensorrt.lowering import lowering_for
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines.schedulers import spread_scheduler
from bytefusion.precision import LEVELS
from bytefusion.workflows.scores import psnr, ssim

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from demo_model.scenes import read
from demo_model.score import HELD_OUT

PARTS = ("modelopt", "tensorrt", "levels", "transfer")
CONFIGS = (("int8", 2.5), ("int8", 3), ("fp8", 4))
CHECKPOINT = open_checkpoint("demo")
FIRST_TEST_SEED = 5000


class Bench:
    def __init__(self, backend: str, floats: str, seeds: int) -> None:
        self.options, self.seeds = {"backend": backend, "float_precision": floats}, seeds
        self.ours = cache(self._ours)

    def _ours(self, precision: str, level: float | None = None, **image: Any) -> list[Image]:
        recipe, scenes = image.pop("recipe", None), HELD_OUT[:: image.pop("every", 1)]
        options = self.options | {"quant_level": level, "recipe": recipe}
        if as_tensorrt := image.pop("as_tensorrt", False):
            options["backend"] = "onnxruntime"  # which computes Q/DQ as it is written
        pipe = Pipeline.load("demo", precision=precision, **options)
        if as_tensorrt:
            pipe.stages.backend.lowering = lowering_for
        prompts = [scene.prompt() for scene in scenes]
        return pipe(prompts, seed=FIRST_TEST_SEED, batch_size=self.seeds, **image).images

    def theirs(self, precision: str, level: float) -> list[Image]:
        """Calibrated on the same prompts, seeds and steps as ours."""
        pipe = StableDiffusionXLPipeline.from_pretrained(DEMO, dtype=torch.float32)
        pipe.set_progress_bar_config(disable=True)
        usual, own = CHECKPOINT.image_settings(), pipe.scheduler

        def draw(prompts: list[str], first_seed: int, steps: int) -> list[Image]:
            generators = [
                torch.Generator().manual_seed(first_seed + i) for i in range(len(prompts))
            ]
            settings = {"num_inference_steps": steps, "guidance_scale": usual.guidance_scale}
            return pipe(prompts, generator=generators, **settings).images

        pipe.scheduler = spread_scheduler(CHECKPOINT.configs["scheduler"], 5)
        known = CHECKPOINT.card["calibration_prompts"]
        simulate(pipe.unet, precision, level, lambda: draw(known, FIRST_SEED, 5))
        pipe.scheduler = own
        prompts = [scene.prompt() for scene in HELD_OUT for _ in range(self.seeds)]
        return [
            image
            for start in range(0, len(prompts), 32)
            for image in draw(prompts[start : start + 32], FIRST_TEST_SEED + start, usual.steps)
        ]

    def decibels(self, images: list[Image], **image: Any) -> list[float]:
        return list(map(psnr, self.ours("fp32", **image), images))


def against_modelopt(bench: Bench) -> None:
    print("| Mean PSNR, dB | ModelOpt | bytefusion | No float exceptions |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        (strict := Path(folder, "strict.toml")).write_text("keep_sensitive = false")
        for config in CONFIGS:
            theirs = fmean(bench.decibels(bench.theirs(*config)))
            ours = [
                fmean(bench.decibels(bench.ours(*config, **r))) for r in ({}, {"recipe": strict})
            ]
            cells = " | ".join(f"{score:.1f} ({score - theirs:+.1f})" for score in ours)
            print(f"| Demo, {config[0]}:{config[1]} | {theirs:.1f} | {cells} |", flush=True)


def tensorrt_graph(bench: Bench) -> None:
    """The graph that TensorRT is given has numbers of its own."""
    print("| Mean PSNR, dB | TensorRT's graph |\n|---|--:|")
    for config in CONFIGS:
        score = fmean(bench.decibels(bench.ours(*config, as_tensorrt=True)))
        print(f"| Demo, {config[0]}:{config[1]} | {score:.2f} |", flush=True)


def levels(bench: Bench) -> None:
    def right(images: list[Image]) -> str:
        return f"{fmean(read(x) == HELD_OUT[i // bench.seeds] for i, x in enumerate(images)):.1%}"

    print("| | Mean PSNR, dB | Worst | Mean SSIM | Right scenes |\n|---|--:|--:|--:|--:|")
    print(f"| FP32 | | | | {right(bench.ours('fp32'))} |")
    for precision in ("int8", "fp8"):
        for level in LEVELS:
            images = bench.ours(precision, level)
            scores, likeness = bench.decibels(images), fmean(map(ssim, bench.ours("fp32"), images))
            cells = f"{fmean(scores):.1f} | {min(scores):.1f} | {likeness:.4f} | {right(images)}"
            print(f"| {precision.upper()} level {level} | {cells} |", flush=True)


def transfer(bench: Bench) -> None:
    """The default statistics, against ones taken at the size and steps in use."""
    print("| INT8 level 3, mean PSNR in dB | Default statistics | Its own |\n|---|--:|--:|")
    for side, steps in ((96, 5), (192, 5), (128, 2), (128, 20)):
        image = {"height": side, "width": side, "steps": steps, "every": 4}
        usual = fmean(bench.decibels(bench.ours("int8", 3, **image), **image))
        pipe = Pipeline.load("demo", precision="int8", quant_level=3, **bench.options)
        pipe.stages.effort = replace(pipe.stages.effort, side=side, probe_side=side, steps=steps)
        prompts = [scene.prompt() for scene in HELD_OUT[:: image["every"]]]
        size = {name: image[name] for name in ("height", "width", "steps")}
        images = pipe(prompts, seed=FIRST_TEST_SEED, batch_size=bench.seeds, **size).images
        own = fmean(bench.decibels(images, **image))
        print(f"| {side} px, {steps} steps | {usual:.1f} | {own:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backend", default="openvino")
    parser.add_argument("--float-precision", default="fp32", help="ModelOpt's is always fp32")
    parser.add_argument("--seeds", type=int, default=2, help="pictures of each scene")
    args = parser.parse_args()
    bench = Bench(args.backend, args.float_precision, args.seeds)
    for part, run in zip(PARTS, (against_modelopt, tensorrt_graph, levels, transfer), strict=True):
        if part in args.parts:
            run(bench)
            print()


if __name__ == "__main__":
    main()
