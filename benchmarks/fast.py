"""`--fast` against plain schedulers that call the UNet as often, in FP32. Prints Markdown."""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from diffusers.utils import numpy_to_pil
from PIL.Image import Image
from torch import Tensor

import ddpm
from bytefusion import Pipeline
from bytefusion.models.checkpoint import DEMO
from bytefusion.pipelines.denoise import solve
from bytefusion.pipelines.fast import Shortcut, gram_of, step_responses
from bytefusion.pipelines.schedulers import Leg, make_scheduler
from bytefusion.pipelines.start import Start
from bytefusion.workflows.scores import psnr

PLAIN = ("Euler", "DDIM", "DPM++2M", "UniPC")
SCHEDULE = "scheduler/scheduler_config.json"
Draw = Callable[..., list[Image]]


def demo(folder: Path, spacing: str) -> Draw:
    model = shutil.copytree(DEMO, folder / spacing)
    config = json.loads((DEMO / SCHEDULE).read_text()) | {"timestep_spacing": spacing}
    (model / SCHEDULE).write_text(json.dumps(config))
    pipe = Pipeline.load(model, precision="fp32", backend="openvino")
    prompts = pipe.stages.checkpoint.card["comparison_prompts"]
    return lambda **options: pipe(prompts, seed=7000, batch_size=4, **options).images


def cifar() -> Draw:
    unet, config = ddpm.load(), json.loads((ddpm.FOLDER / "scheduler_config.json").read_text())
    config |= {"clip_sample": False, "timestep_spacing": "trailing"}

    def run(scheduler: Any, seed: int, count: int, shortcut: Shortcut | None) -> list[Any]:
        def predict(index: int, sample: Tensor) -> Tensor:
            return unet(sample, scheduler.timesteps[index]).sample

        noise = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
        start = Start(noise * scheduler.init_noise_sigma)
        return list(solve(Leg.whole(scheduler), predict, start, [], shortcut))

    def draw(scheduler: str, steps: int, fast_calls: int | None = None) -> list[Image]:
        fresh, shortcut = partial(make_scheduler, config, scheduler, steps), None
        if fast_calls:
            gram = gram_of(prediction for _, prediction in run(fresh(), 1, 4, None))
            shortcut = Shortcut.of(fast_calls, gram, step_responses(Leg.whole(fresh())))
        x, _ = run(fresh(), 2, 16, shortcut)[-1]
        return numpy_to_pil((x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy())

    return draw


def row(title: str, draw: Draw, steps: int, calls: int) -> None:
    whole = draw(scheduler="Euler", steps=steps)
    fast = list(map(psnr, whole, draw(scheduler="Euler", steps=steps, fast_calls=calls)))
    plain = {name: fmean(map(psnr, whole, draw(scheduler=name, steps=calls))) for name in PLAIN}
    best = max(plain, key=plain.__getitem__)
    print(
        f"| {title} | {fmean(fast):.1f} | {min(fast):.1f} | {plain[best]:.1f} ({best}) |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--calls", type=int, default=12)
    args = parser.parse_args()
    print("| PSNR, dB | `--fast`, mean | Worst | Best plain scheduler, mean |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for spacing in ("leading", "trailing"):
            row(f"Demo, {spacing} timesteps", demo(Path(folder), spacing), args.steps, args.calls)
    row("DDPM, trailing timesteps", cifar(), args.steps, args.calls)


if __name__ == "__main__":
    main()
