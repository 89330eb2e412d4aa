"""A component, its weights and a recipe become ONNX files."""

from __future__ import annotations

from pathlib import Path

import torch

from bytefusion.calibration.recipe import Recipe, by_transformer
from bytefusion.graphs.layers import Layers
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.networks import NETWORKS
from bytefusion.graphs.parts import EVEN_STEP_FILE, PROMPT_FILE, STEP_FILE, cut, is_cut
from bytefusion.graphs.writer import DATA_FILE, MODEL_FILE, GraphWriter, Written
from bytefusion.models.components import Component
from bytefusion.models.modules import skeleton
from bytefusion.precision import Precision


def export(
    component: Component,
    lowering: Lowering,
    recipe: Recipe | None,
    folder: Path,
    plain: Path | None = None,
) -> Path:
    """`plain` is the folder of the same export without LoRAs. It only saves time."""
    module, weights = skeleton(component)
    if recipe and lowering.token_rows:
        recipe = recipe.with_pooled_prompts()
    with (folder / DATA_FILE).open("wb") as data:
        graph = GraphWriter(data, Written(plain) if plain and recipe else None)
        layers = Layers(graph, module, weights, lowering, recipe)
        narrow = lowering.floats is not Precision.FP32
        inputs = {
            name: graph.cast(name, name, layers.dtype)
            if narrow and component.dtype(name).is_floating_point
            else name
            for name in component.inputs
        }
        results = NETWORKS[component.kind](layers, module, inputs)
        if narrow:
            results = [graph.cast("model", result, torch.float32) for result in results]
    opset = 22 if lowering.floats is Precision.BF16 else 20  # Conv has BF16 from 22
    models = {MODEL_FILE: graph.finish(component, results, opset)}
    if is_cut(component, lowering):
        prompt, step = cut(component, lowering)
        given = {layers.results[name]: name for name in prompt.outputs}
        models[PROMPT_FILE] = graph.finish(prompt, _handed_over(layers, prompt), opset)
        models[STEP_FILE] = graph.finish(step, results, opset, given)
        models[EVEN_STEP_FILE] = graph.finish(step, results, opset, given | layers.if_even)
    for name, model in models.items():
        (folder / name).write_bytes(model.SerializeToString())
    return folder / MODEL_FILE


def _handed_over(layers: Layers, prompt: Component) -> list[str]:
    """The keys and values. TensorRT writes out with one kernel all that come from one Split."""
    values, graph = {name: layers.results[name] for name in prompt.outputs}, layers.graph
    if layers.lowering.token_rows:
        for scope, names in by_transformer(values).items():
            joined = graph.op(scope, "Concat", *map(values.__getitem__, names), axis=0)
            count = len(names)
            parts = graph.ops(scope, "Split", [joined], count, axis=0, num_outputs=count)
            values |= zip(names, parts, strict=True)
    return list(values.values())
