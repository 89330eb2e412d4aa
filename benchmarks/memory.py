"""What an image needs of a GPU's memory, and what decoding in tiles costs. Prints Markdown.

`engines` builds with TensorRT-RTX, which needs no GPU, and adds up the builder's own figures.
`tiles` decodes photographs with the model's VAE in PyTorch, whole and in tiles.
"""

from __future__ import annotations

import argparse
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image, ImageOps
from skimage import data

from bytefusion.engines.devices import CPU, cpu_floats
from bytefusion.models.components import Shapes, components_of
from bytefusion.models.modules import TorchModule
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines import tiles
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def engines(args: argparse.Namespace) -> None:
    print("| GB | CLIP | CLIP 2 | UNet | VAE-Dec | All loaded | `--low-vram` |")
    print("|---" + "|--:" * 6 + "|")
    for precision in args.precisions:
        settings = BuildSettings(
            backend="tensorrt-rtx",
            target="sm89",
            precision=precision,
            cache_dir=args.cache_dir,
            statistics=args.statistics,
        )
        stages, needs = Stages(args.model, settings, running=False), []
        image = stages.checkpoint.image_settings(height=args.side, width=args.side)
        for name in stages.needed():
            shapes = stages.shapes(name, image)
            figures = stages.engine(name, shapes).details["kernels"]
            needs.append((figures["weight_bytes"] / 1e9, figures["scratch_bytes"] / 1e9))
        weights, scratches = zip(*needs, strict=True)
        cells = [f"{own:.2f} + {scratch:.2f}" for own, scratch in needs]
        totals = sum(weights) + max(scratches), max(map(sum, needs))
        row(precision.upper(), *cells, *(f"{total:.2f}" for total in totals))


@torch.no_grad()
def tiling(args: argparse.Namespace) -> None:
    components = components_of(open_checkpoint(args.model))
    dtype = torch.bfloat16 if Precision.BF16 in cpu_floats() else torch.float32
    encode, decode = (TorchModule(components[f"vae_{n}coder"], dtype, CPU) for n in ("en", "de"))
    for half in (encode, decode):
        half.module.to(memory_format=torch.channels_last)
    tile = Shapes(1, args.tile // 8, args.tile // 8)
    print(f"| PSNR, dB, in {dtype} | Mosaic tiles | Plain tiles | Encoded |\n|---|--:|--:|--:|")
    for name in ("astronaut", "rocket"):
        photo = ImageOps.fit(Image.fromarray(getattr(data, name)()), (args.side, args.side))
        pixels = torch.tensor(np.array(photo)).permute(2, 0, 1)[None] / 127.5 - 1
        latents = encode({"image": pixels})["mean"]
        whole, cells = decode({"latents": latents})["image"].clamp(-1, 1), []
        images = []
        for bands in (tiles.BANDS, 1):
            with patch.object(tiles, "BANDS", bands):
                images.append(tiles.tiled(decode.component, decode, tile)({"latents": latents}))
        in_tiles = tiles.tiled(encode.component, encode, tile)({"image": pixels})["mean"]
        for image in (*images, decode({"latents": in_tiles})):
            error = image["image"].clamp(-1, 1) - whole
            cells.append(f"{10 * (2**2 / error.square().mean()).log10():.1f}")
        row(name, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("engines", "tiles"))
    parser.add_argument("model", help="SDXL, or the folder that checkpoint.py writes")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--tile", type=int, default=640)
    parser.add_argument("--precisions", nargs="+", default=("int8", "fp8"))
    parser.add_argument("--cache-dir")
    parser.add_argument("--statistics")
    arguments = parser.parse_args()
    {"engines": engines, "tiles": tiling}[arguments.part](arguments)
