"""Times our INT8 recipe and a plain one, in turn. Usage: recipe_cost.py MODEL CACHE REPORT.json

The plain one has the level's every layer in INT8, smoothing on linears alone, and no centring.
"""

from __future__ import annotations

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from bytefusion.calibration.recipe import plan
from bytefusion.calibration.scales import LayerScales
from bytefusion.calibration.statistics import Statistics
from bytefusion.models.components import Shapes
from bytefusion.pipelines.checks import reference_of
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.recipe_file import RecipeFile
from bytefusion.settings import BuildSettings

SHAPES, ROUNDS = Shapes(2, 64, 64), 5


def main(model: str, cache: str, report: str) -> None:
    settings = BuildSettings(backend="openvino", precision="int8", cache_dir=cache)
    ours, plain = Stages(model, settings), Stages(model, settings)
    seen, strict = (
        Statistics.load(ours.statistics_file()),
        RecipeFile(Path(), None, None, False, {}),
    )
    whole = plan(seen, Precision.INT8, 2.5, strict)
    simple = {
        scales: LayerScales(scales.amax, None if ".conv" in name else scales.smoothing)
        for name, scales in whole.layers.items()
    }
    layers = {name: simple[scales] for name, scales in whole.layers.items()}
    plain.recipe = lambda *_: replace(whole, layers=layers)

    sides = {"UNet": ours, "Plain UNet": plain}
    built = {name: stages.engine("unet", SHAPES) for name, stages in sides.items()}
    engines = {name: stages.load("unet", SHAPES, built[name]) for name, stages in sides.items()}
    sample = reference_of(ours, "unet", SHAPES)
    inputs = {name: sample[name].repeat_interleave(2, 0) for name in ours.components["unet"].inputs}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + ROUNDS):
        for name, engine in engines.items():
            started = time.perf_counter()
            engine(inputs)
            seconds[name].append(time.perf_counter() - started)
    modules = [
        {"name": name, "precision": "INT8", "calls": ROUNDS, "ms": 1000 * sum(times[1:])}
        for name, times in seconds.items()
    ]
    Path(report).write_text(json.dumps({"modules": modules}))


if __name__ == "__main__":
    main(*sys.argv[1:])
