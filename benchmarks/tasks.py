"""What 8 bits lose in each task on the demo model, beside plain txt2img. Prints Markdown."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from bytefusion import Pipeline
from bytefusion.workflows.scores import psnr

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "scripts")]
import companions


def tasks(folder: Path) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """The options of each one's `load`, and of its call."""
    nets = [companions.write_controlnet(folder / f"controlnet-{seed}", seed) for seed in range(2)]
    picture, hint = companions.picture(), companions.outline()
    masked = {"input_image": picture, "mask": companions.left_half()}
    return {
        "txt2img": ({}, {}),
        "img2img, strength 0.3, the picture's own prompt": (
            {},
            {"input_image": picture, "template": "a large green circle on yellow"},
        ),
        "img2img, strength 0.3": ({}, {"input_image": picture}),
        "img2img, strength 0.6": ({}, {"input_image": picture, "strength": 0.6}),
        "img2img, strength 1": ({}, {"input_image": picture, "strength": 1}),
        "inpaint, 4 channels": ({}, masked),
        "inpaint, 9 channels": ({"model": companions.write_inpainter(folder / "nine")}, masked),
        "Refiner": ({"refiner": companions.write_refiner(folder / "refiner")}, {}),
        "ControlNet": ({"controlnet": nets[0]}, {"control_image": hint}),
        "Two ControlNets": ({"controlnet": nets}, {"control_image": [hint, picture]}),
        "Two chunks": ({}, {"template": "{0}" + ", {0}" * 14}),
        "Weights": ({}, {"template": "({0}:1.2)"}),
        "A second prompt": ({}, {"prompt_2": "a large blue star on black"}),
        "Guidance rescale": ({}, {"guidance_rescale": 0.7}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["int8", "fp8"])
    parser.add_argument("--images", type=int, default=4, help="for each prompt")
    args = parser.parse_args()

    def draw(precision: str, load: dict[str, Any], call: dict[str, Any]) -> list[Any]:
        usual = {"model": "demo", "backend": "openvino", "float_precision": "fp32"}
        pipe, call = Pipeline.load(**usual | load, precision=precision), dict(call)
        template = call.pop("template", "{0}")
        prompts = [*map(template.format, pipe.stages.checkpoint.card["comparison_prompts"])]
        return pipe(prompts, seed=7000, batch_size=args.images, **call).images

    print(f"| PSNR, dB | {' | '.join(map(str.upper, args.formats))} |")
    print("|---|" + "--:|" * len(args.formats))
    with tempfile.TemporaryDirectory() as folder:
        for name, task in tasks(Path(folder)).items():
            floats = draw("fp32", *task)
            scores = (fmean(map(psnr, floats, draw(own, *task))) for own in args.formats)
            print(f"| {name} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
