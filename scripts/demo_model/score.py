"""Scores the demo model on scenes that it never saw: `cd scripts && python -m demo_model.score`."""

from __future__ import annotations

import argparse
from pathlib import Path

from PIL import Image

from bytefusion import Pipeline
from demo_model.scenes import SCENES, read

HELD_OUT = [scene for scene in SCENES if scene.held_out]


def verdicts(
    pipe: Pipeline, seeds: int, guidance_scale: float | None = None
) -> tuple[list[Image.Image], list[bool]]:
    """Pictures of the held-out scenes, and whether each shows its scene."""
    prompts = [scene.prompt() for scene in HELD_OUT]
    images = pipe(prompts, seed=1000, batch_size=seeds, guidance_scale=guidance_scale).images
    return images, [read(image) == HELD_OUT[index // seeds] for index, image in enumerate(images)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--quant-level", type=float)
    parser.add_argument("--guidance-scale", type=float)
    parser.add_argument("--seeds", type=int, default=2, help="pictures of each scene")
    parser.add_argument("--sheet", type=Path, help="save 16 evenly spaced pictures here")
    args = parser.parse_args()
    pipe = Pipeline.load(args.model, precision=args.precision, quant_level=args.quant_level)
    images, right = verdicts(pipe, args.seeds, args.guidance_scale)
    print(f"{sum(right)} of {len(right)} right ({sum(right) / len(right):.1%})")
    if args.sheet:
        sheet = Image.new("RGB", (8 * 128, 2 * 128))
        for index, image in enumerate(images[:: len(images) // 16][:16]):
            sheet.paste(image, (index // 2 * 128, index % 2 * 128))
        sheet.save(args.sheet)


if __name__ == "__main__":
    main()
