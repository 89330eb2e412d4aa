"""The engine's file: the 8-bit layers of a recipe. The float ones stay in the checkpoint."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bytefusion.calibration.recipe import Recipe
from bytefusion.calibration.scales import LayerScales
from bytefusion.engines.job import Job
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.operands import Operands
from bytefusion.graphs.quantize import Quantizer
from bytefusion.models.modules import skeleton
from bytefusion.models.weights import Weights
from bytefusion.progress import counted, progress_bar

FILE = "engine.safetensors"
DOUBLING = ":doubling"  # after an upsampler's name, for its form in Operands.before_doubling


def read_floats(weights: Weights, names: list[str], device: torch.device) -> Operands:
    """Layers that read one tensor, as one layer."""
    paths = [name.removesuffix(DOUBLING) for name in names]
    weight, bias = (
        torch.cat([weights[f"{path}.{leaf}"].to(device) for path in paths])
        if f"{paths[0]}.{leaf}" in weights.shapes
        else None
        for leaf in ("weight", "bias")
    )
    assert weight is not None
    floats = Operands(weight, bias)
    return floats.before_doubling() if paths != names else floats


def write_quantized(job: Job, recipe: Recipe, device: torch.device, folder: Path) -> None:
    _, weights = skeleton(job.component)
    quantizer = Quantizer(recipe.precision, Lowering(job.floats))
    readers: dict[LayerScales, list[str]] = defaultdict(list)
    for name, scales in recipe.layers.items():
        readers[scales].append(name)
    groups = list(readers.items())
    groups += [(s, [name + DOUBLING]) for s, (name, *_) in groups if ".upsamplers." in name]

    tensors: dict[str, Tensor] = {}
    if plain := job.plain():  # only what the LoRAs change is rounded again
        tensors = load_file(plain / FILE)
        groups = [
            (scales, names)
            for scales, names in groups
            if any(weights.changed(f"{name.removesuffix(DOUBLING)}.weight") for name in names)
        ]
    with progress_bar(f"Quantizing {job.component.label}", len(groups)) as bar:
        for scales, names in counted(groups, bar):
            # Together, so that in FP8 they share one scale and can be one product.
            floats = read_floats(weights, names, device)
            operands = quantizer.operands(floats, scales)
            assert operands.scale is not None
            (smoothing, offset), step = quantizer.affine(scales), quantizer.step(scales.amax).item()
            outputs, ones = len(operands.weight), torch.ones(operands.weight.shape[1])
            by_output = {
                "weight": operands.weight.movedim(1, -1),
                "scale": step * operands.scale.float().expand(outputs),
                "bias": torch.zeros(outputs) if operands.bias is None else operands.bias,
            }
            by_input = {
                "factor": (ones if smoothing is None else smoothing.float()) / step,
                "offset": (0 * ones if offset is None else offset.float()) / step,
            }
            for index, name in enumerate(names):
                own = {part: x.chunk(len(names))[index] for part, x in by_output.items()} | by_input
                for part, x in own.items():
                    layout = torch.contiguous_format
                    tensors[f"{name}/{part}"] = x.to("cpu", copy=True, memory_format=layout)
    save_file(tensors, folder / FILE)
