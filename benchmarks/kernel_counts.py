"""Counts the kernels that TensorRT-RTX compiles the UNet to, with no GPU. Prints Markdown.

These are counts, not times. A full-size SDXL needs 17 GB of memory and 11 GB of disk.
"""

from __future__ import annotations

import argparse
import io
import math
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from bytefusion.calibration.recipe import Recipe
from bytefusion.calibration.scales import LayerScales
from bytefusion.engines import parts
from bytefusion.engines.devices import CPU
from bytefusion.engines.job import Job
from bytefusion.engines.tensorrt import TensorRTRTX
from bytefusion.engines.tensorrt.build import KERNELS_FILE
from bytefusion.engines.tensorrt.lowering import lowering_for
from bytefusion.graphs.export import export
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.operands import Operands
from bytefusion.graphs.qdq import GraphQuantizer
from bytefusion.graphs.writer import DATA_FILE, MODEL_FILE, GraphWriter
from bytefusion.models.components import Component, Shapes
from bytefusion.models.modules import TorchModule, skeleton
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings

FP16 = Precision.FP16
CONFIGS = ("fp16", "int8:2.5", "int8:3", "fp8:4")
_TENSOR = re.compile(r"Dimensions: \[([\d,]*)\], [^}]*?Datatype: (\w+)")
_SIZES = {"Bool": 1, "Int8": 1, "FP8": 1, "Half": 2, "Float": 4, "Int32": 4, "Int64": 8}


@dataclass(frozen=True)
class Counts:
    step: int
    total: int  # with those that run once for a prompt
    step_bytes: int
    eight_bit_layers: frozenset[str]
    attention_types: tuple[str, ...]  # that each fused attention reads


def counts_of(kernels: Sequence[str], per_prompt: int) -> Counts:
    """From lines of the builder's log, the prompt's last."""
    step, moved, layers, attentions = len(kernels) - per_prompt, 0, set(), []
    for index, kernel in enumerate(kernels):
        _, inputs, _constants, outputs = re.split("Inputs: |Constants: |Outputs: ", kernel)
        if index < step:
            for dimensions, datatype in _TENSOR.findall(inputs + outputs):
                moved += _SIZES[datatype] * math.prod(map(int, re.findall(r"\d+", dimensions)))
        types = [datatype for _, datatype in _TENSOR.findall(inputs)]
        if kernel.startswith("Name: _gemm_mha"):
            attentions.append(types[0])
        elif {"Int8", "FP8"} & set(types) and re.search("LayerType: (gemm|correlation)", kernel):
            layers.update(re.findall(r"([\w.]+)/(?:Conv|MatMul)", outputs))
    return Counts(step, len(kernels), moved, frozenset(layers), tuple(attentions))


def share_weights(path: Path) -> None:
    """Let layers of one kind and shape read one weight. Those with a common input keep theirs."""
    model = onnx.load(path, load_external_data=False)
    first: dict[object, str] = {}
    swaps = {}
    for weight in model.graph.initializer:
        name = weight.name
        if math.prod(weight.dims) > 1e5 and not re.search(r"attn2\.to_[kv]|time_emb", name):
            kind = name.partition("transformer_blocks.")[2].partition(".")[2]
            swaps[name] = first.setdefault((kind, *weight.dims, weight.data_type), name)
    for node in model.graph.node:
        node.input[:] = [swaps.get(name, name) for name in node.input]
    for index, weight in reversed(list(enumerate(model.graph.initializer))):
        if swaps.get(weight.name, weight.name) != weight.name:
            del model.graph.initializer[index]
    path.write_bytes(model.SerializeToString())


def measure(
    unet: Component,
    recipe: Recipe | None,
    shapes: Shapes,
    targets: Sequence[str],
    plain: bool,
    shared: bool = False,
) -> Iterator[Counts]:
    """One export, then an engine for each target. Each is deleted once it is counted."""
    lowering = Lowering(FP16) if plain else lowering_for(FP16, recipe.precision if recipe else FP16)
    write: Callable[[Path], Path] = (
        partial(plain_export, unet, recipe) if plain else partial(export, unet, lowering, recipe)
    )
    with tempfile.TemporaryDirectory() as graphs:
        path = write(Path(graphs))
        for file in path.parent.glob("*.onnx") if shared else ():
            share_weights(file)
        for target in targets:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                job = Job(unet, shapes, FP16, lambda: path, folder, recipe=lambda: recipe)
                built = parts.build(TensorRTRTX(None, target), lowering, job, folder)
                assert built is not None
                kernels = (folder / KERNELS_FILE).read_text().splitlines()
            yield counts_of(kernels, built.per_prompt)


def traced(unet: Component) -> onnx.GraphProto:
    """torch.onnx of diffusers' module in FP16, with our inputs. The weights are inputs too."""

    class Stock(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.engine = TorchModule(unet, torch.float16, CPU)
            self.unet = self.engine.module

        def forward(self, *inputs: Tensor) -> Tensor:
            return self.engine(dict(zip(unet.inputs, inputs, strict=True)))["prediction"]

    samples = tuple(torch.zeros(unet.shape(name, Shapes(2, 8, 8))) for name in unet.inputs)
    dynamic = {
        name: {index: axis for index, axis in enumerate(axes) if isinstance(axis, str)}
        for name, axes in unet.inputs.items()
    }
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Stock(),
            samples,
            file,
            input_names=list(unet.inputs),
            dynamic_axes=dynamic,
            opset_version=20,
            dynamo=False,
            export_params=False,
            do_constant_folding=False,
        )
    return onnx.load_from_string(file.getvalue()).graph


def plain_export(unet: Component, recipe: Recipe | None, folder: Path) -> Path:
    """The traced graph, with Q/DQ before each of the recipe's products, as ModelOpt places it."""
    source, weights = traced(unet), skeleton(unet)[1]
    layers, attentions = (recipe.layers, recipe.attentions) if recipe else ({}, {})
    # SmoothQuant on linears, no centring, and one quantizer for the readers of one tensor.
    simple = {
        scales: LayerScales(scales.amax, None if ".conv" in name else scales.smoothing)
        for name, scales in layers.items()
    }
    with (folder / DATA_FILE).open("wb") as data:
        graph, values = GraphWriter(data), {name: name for name in ("", *unet.inputs)}
        quantizer = GraphQuantizer(graph, recipe.precision if recipe else FP16, Lowering(FP16))
        for given in source.input[len(unet.inputs) :]:
            name = given.name.removeprefix("unet.")
            if (layer := name.removesuffix(".weight")) in layers:
                stored = quantizer.operands(Operands(weights[name], None), simple[layers[layer]])
                both = graph.tensor(name, stored.weight), graph.tensor(name, stored.scale)
                values[given.name] = graph.op(layer, "DequantizeLinear", *both, axis=0)
            else:
                values[given.name] = graph.tensor(name, weights[name].half())
        quantized: dict[tuple[str, LayerScales], str] = {}
        for node in source.node:
            scope, inputs = _module_of(node.name), [values[name] for name in node.input]
            if node.op_type in ("Conv", "MatMul") and scope in layers:
                key = inputs[0], simple[layers[scope]]
                inputs[0] = quantized[key] = quantized.get(key) or quantizer.layer_input(
                    scope, *key, trailing_axes=0
                )
            elif node.op_type == "MatMul" and scope in attentions:
                q, k, v = attentions[scope].qkv_amax.tolist()
                amaxes = (q, k) if node.name.endswith("MatMul") else (1, v)
                inputs = list(map(partial(quantizer.activation, scope), inputs, amaxes))
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            outputs = graph.ops(scope, node.op_type, inputs, len(node.output), **attributes)
            values |= zip(node.output, outputs, strict=True)
    model = graph.finish(unet, [values[source.output[0].name]], 20)
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    return folder / MODEL_FILE


def _module_of(node: str) -> str:
    """`/unet/mid_block/resnets.0/conv1/Conv` is in `mid_block.resnets.0.conv1`."""
    return ".".join(node.split("/")[2:-1]) or "model"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as the folder that checkpoint.py writes")
    parser.add_argument("--configs", nargs="+", default=CONFIGS, help="FORMAT[:LEVEL]")
    parser.add_argument("--graphs", nargs="+", choices=("ours", "plain"), default=("ours", "plain"))
    parser.add_argument("--targets", nargs="+", default=("sm86", "sm89", "sm120"))
    parser.add_argument("--size", type=int, default=1024, help="in pixels")
    parser.add_argument("--share-weights", action="store_true", help="to build in less memory")
    parser.add_argument("--statistics", type=Path)
    parser.add_argument("--cache-dir", type=Path)
    args = parser.parse_args()
    print(
        "| Graph | Target | Kernels a step | In all | Activations a step, GB "
        "| 8-bit layers | Fused attentions | In 8 bits |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    for config in args.configs:
        name, _, level = config.partition(":")
        precision = Precision(name)
        settings = BuildSettings(
            backend="tensorrt",
            precision=precision,
            quant_level=float(level) if level else None,
            statistics=args.statistics if precision.quantized else None,
            cache_dir=args.cache_dir,
        )
        stages = Stages(args.model, settings, building=False)
        side = args.size // stages.checkpoint.pixels_per_latent
        shapes, unet = Shapes(2, side, side), stages.components["unet"]
        recipe = stages.recipe("unet", shapes)
        asked = recipe.layers.keys() if recipe else set()
        targets = [t for t in args.targets if precision in TensorRTRTX(None, t).precisions]
        for graph in args.graphs:
            found = measure(unet, recipe, shapes, targets, graph == "plain", args.share_weights)
            for target, counts in zip(targets, found, strict=True):
                attentions = counts.attention_types
                cells = (
                    f"{config}, {graph} | {target} | {counts.step} | {counts.total}",
                    f"{counts.step_bytes / 1e9:.2f}",
                    f"{len(asked & counts.eight_bit_layers)} of {len(asked)}",
                    f"{len(attentions)} | {len(attentions) - attentions.count('Half')}",
                )
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
