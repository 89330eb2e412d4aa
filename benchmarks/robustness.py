"""What 8 bits lose on inputs that calibration did not see, through real engines. Prints Markdown.

The model is the demo model, or one that `demo_model.train_validation` wrote. Needs peft.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

from PIL.Image import Image

from bytefusion import Pipeline
from bytefusion.calibration.effort import PROMPTS
from bytefusion.models.checkpoint import DEMO
from bytefusion.workflows.scores import psnr
from lora import trained_lora
from outliers import write_outlier_model

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from demo_model.score import HELD_OUT

NARROW_PROMPTS = [
    f"a {colour} {shape} on white" for colour in ("red", "blue") for shape in ("circle", "square")
]
FIRST_TEST_SEED = 9000


@dataclass(frozen=True)
class Case:
    """Options of `Pipeline.load` for every precision, for 8 bits alone, and of the call."""

    model_options: dict[str, Any] = field(default_factory=dict)
    calibration_options: dict[str, Any] = field(default_factory=dict)
    call_options: dict[str, Any] = field(default_factory=dict)
    prompt_weight: float = 1


def create_cases(model: Path, work_directory: Path) -> dict[str, Case]:
    """Return the cases by title. The LoRA and the outlier model are reused if they exist."""
    lora = work_directory / "two-tone"
    if not lora.exists():
        trained_lora(work_directory, model=model)
    outlier_model = work_directory / "outliers"
    if not outlier_model.exists():
        write_outlier_model(model, outlier_model)
    return {
        "Calibrated": Case(),
        "Weight 2": Case(prompt_weight=2),
        "Weight 4": Case(prompt_weight=4),
        "Weight -4": Case(prompt_weight=-4),
        "Second prompt": Case(call_options={"prompt_2": "a large blue star on black"}),
        "LoRA": Case(model_options={"loras": lora}),
        "LoRA, calibrated": Case({"loras": lora}, {"calibrate_loras": True}),
        "Generic calibration": Case(calibration_options={"calibration_prompts": PROMPTS}),
        "Narrow calibration": Case(calibration_options={"calibration_prompts": NARROW_PROMPTS}),
        "Outlier channels": Case(model_options={"model": outlier_model}),
    }


def generate_images(args: argparse.Namespace, case: Case, **precision_options: Any) -> list[Image]:
    options = {"model": args.model, "backend": args.backend, "float_precision": "fp32"}
    pipe = Pipeline.load(**options | case.model_options | precision_options)
    prompts = [
        f"a ({scene.colour} {scene.shape}:{case.prompt_weight}) on {scene.background}"
        for scene in HELD_OUT[:: args.scene_stride]
    ]
    return pipe(prompts, seed=FIRST_TEST_SEED, steps=args.steps, **case.call_options).images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="for this model's LoRA and outlier copy")
    parser.add_argument("--model", type=Path, default=DEMO)
    parser.add_argument("--configs", nargs="+", default=["int8:2.5", "int8:3", "fp8:4"])
    parser.add_argument("--cases", nargs="+", help="row titles; by default all")
    parser.add_argument("--backend", default="openvino")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--scene-stride", type=int, default=2, help="1 uses all 64 scenes")
    args = parser.parse_args()
    args.work_directory.mkdir(parents=True, exist_ok=True)
    cases = create_cases(args.model, args.work_directory)

    print(f"| Mean (median) PSNR, dB | {' | '.join(args.configs)} |")
    print("|---|" + "--:|" * len(args.configs))
    for title in args.cases or cases:
        case = cases[title]
        references = generate_images(args, case, precision="fp32")
        cells = []
        for config in args.configs:
            precision, level = config.split(":")
            options = {"precision": precision, "quant_level": float(level)}
            images = generate_images(args, case, **options, **case.calibration_options)
            scores = list(map(psnr, references, images))
            cells.append(f"{fmean(scores):.1f} ({median(scores):.1f})")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
