"""Quality on google/ddpm-cifar10-32, a real trained denoiser, against ModelOpt. Prints Markdown.

It is no SDXL, so this drives calibration, the recipe and the graph writer directly.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.utils import numpy_to_pil
from huggingface_hub import snapshot_download
from torch import Tensor

from baseline import simulate
from bytefusion.calibration.effort import FIRST_SEED
from bytefusion.calibration.observe import Observer
from bytefusion.calibration.recipe import Recipe, plan
from bytefusion.calibration.sensitivity import measure_gains
from bytefusion.calibration.statistics import Statistics
from bytefusion.engines import registry
from bytefusion.engines.job import Job
from bytefusion.engines.protocol import Backend
from bytefusion.graphs.layers import Layers
from bytefusion.graphs.networks import embedding, unet_blocks
from bytefusion.graphs.writer import DATA_FILE, MODEL_FILE, GraphWriter
from bytefusion.models.components import Component, Shapes
from bytefusion.models.part import Part
from bytefusion.models.weights import Weights
from bytefusion.precision import Precision
from bytefusion.recipe_file import RecipeFile
from bytefusion.settings import BuildSettings
from bytefusion.workflows.scores import psnr

FOLDER = Path(snapshot_download("google/ddpm-cifar10-32", allow_patterns=["*.json", "*tensors"]))
PICTURE = ("batch", 3, "height", "width")
COMPONENT = Component(
    "unet",
    "UNet",
    "unet",
    SimpleNamespace(pixels_per_latent=1),
    {"sample": PICTURE, "time_features": ("batch", 128)},
    {"prediction": PICTURE},
)
CALIBRATION = range(FIRST_SEED, FIRST_SEED + 16)
Denoiser = Callable[[Tensor, Tensor], Tensor]


def load() -> Any:
    return UNet2DModel.from_pretrained(FOLDER).requires_grad_(False)


def draw(denoiser: Denoiser, seeds: range, steps: int, **schedule: str) -> Tensor:
    scheduler = DDIMScheduler.from_pretrained(FOLDER, **schedule)
    scheduler.set_timesteps(steps)
    generators = (torch.Generator().manual_seed(seed) for seed in seeds)
    x = torch.stack([torch.randn(3, 32, 32, generator=generator) for generator in generators])
    for timestep in scheduler.timesteps:
        x = scheduler.step(denoiser(x, timestep), timestep, x).prev_sample
    return x


def stock(unet: Any) -> Denoiser:
    return lambda x, timestep: unet(x, timestep).sample


def calibration_run(unet: Any, seeds: range = CALIBRATION, steps: int = 10) -> Tensor:
    return draw(stock(unet), seeds, steps, timestep_spacing="linspace")


def calibrate() -> Statistics:
    observed, probed = load(), load()
    seen = Observer(observed, "UNet", {}).watch(partial(calibration_run, observed), CALIBRATION)
    work = partial(calibration_run, probed, CALIBRATION[:4], 6)
    return seen.with_gains(measure_gains(probed, work, 0))


def engine(backend: Backend, recipe: Recipe, batch: int, folder: Path) -> Denoiser:
    unet, lowering = load(), backend.lowering(Precision.FP32, recipe.precision)
    with (folder / DATA_FILE).open("wb") as data:
        graph = GraphWriter(data)
        layers = Layers(
            graph, unet, Weights(Part({}, (*FOLDER.glob("*.safetensors"),))), lowering, recipe
        )
        time = layers.silu(unet, embedding(layers, unet.time_embedding, "time_features"))
        result = unet_blocks(layers, unet, "sample", time, None)
    (folder / MODEL_FILE).write_bytes(graph.finish(COMPONENT, [result], 20).SerializeToString())
    job = Job(COMPONENT, Shapes(batch, 32, 32), Precision.FP32, lambda: folder / MODEL_FILE, folder)
    kernels = backend.build(job, folder)
    if kernels and recipe.precision in backend.native():
        assert kernels.eight_bit == len(recipe.layers), kernels
    run = backend.load(job, folder)

    def denoiser(x: Tensor, timestep: Tensor) -> Tensor:
        features = unet.time_proj(timestep.expand(len(x)))
        return run({"sample": x, "time_features": features})["prediction"]

    return denoiser


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--backend", default="openvino")
    parser.add_argument("--configs", nargs="+", default=["int8:2.5", "int8:3", "fp8:3"])
    args = parser.parse_args()
    backend = registry.choose(BuildSettings(backend=args.backend, device="cpu"), True, True)[1]

    def pictures(denoiser: Denoiser) -> list[Any]:
        x = draw(denoiser, range(args.images), args.steps)
        return numpy_to_pil((x / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy())

    def score(denoiser: Denoiser) -> float:
        return fmean(map(psnr, originals, pictures(denoiser)))

    originals, statistics = pictures(stock(load())), calibrate()
    print("| Mean PSNR, dB | ModelOpt | bytefusion | No float exceptions |\n|---|--:|--:|--:|")
    for config in args.configs:
        precision, level = Precision(config.split(":")[0]), float(config.split(":")[1])
        peer = load()
        simulate(peer, precision, level, partial(calibration_run, peer))
        theirs, cells = score(stock(peer)), []
        for keep_sensitive in (True, False):
            edits = RecipeFile(Path(), None, None, keep_sensitive, {})
            with tempfile.TemporaryDirectory() as folder:
                recipe = plan(statistics, precision, level, edits)
                ours = score(engine(backend, recipe, args.images, Path(folder)))
            cells.append(f"{ours:.1f} ({ours - theirs:+.1f})")
        print(f"| DDPM, {config} | {theirs:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
