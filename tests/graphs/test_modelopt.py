"""Our Q/DQ graph against ModelOpt's simulation of the same scales."""

from dataclasses import replace

import modelopt.torch.quantization as mtq
import onnx
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor

from bytefusion.calibration.scales import LayerScales
from bytefusion.engines.devices import CPU
from bytefusion.engines.onnxruntime import open_session
from bytefusion.graphs.export import export
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import Shapes
from bytefusion.models.modules import TorchModule
from bytefusion.pipelines.checks import reference_of
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings
from oracle import relative_error

SHAPES = Shapes(1, 16, 16)


def as_modelopt_can(recipe):
    """It has no centring or compensated rounding. test_quantize.py covers those."""
    plain = {
        scales: LayerScales((scales.inputs.bounds * factors).abs().max().item(), scales.smoothing)
        for scales in recipe.layers.values()
        for factors in [1 if scales.smoothing is None else scales.smoothing]
    }
    return replace(recipe, layers={name: plain[scales] for name, scales in recipe.layers.items()})


def simulated(component, recipe):
    engine = TorchModule(component, torch.float32, CPU)
    unet, int8 = engine.module, recipe.precision is Precision.INT8
    unet.set_attn_processor(AttnProcessor())  # the fused one skips the softmax quantizer
    bits = {"num_bits": 8 if int8 else (4, 3)}
    rules = [
        {"quantizer_name": "*_quantizer", "cfg": {**bits, "axis": None}},
        {"quantizer_name": "*weight_quantizer", "cfg": {**bits, "axis": 0 if int8 else None}},
    ]
    mtq.quantize(unet, {"quant_cfg": rules, "algorithm": None})
    mtq.disable_quantizer(unet, "*")
    for name, scales in recipe.layers.items():
        layer = unet.get_submodule(name)
        if scales.smoothing is not None:
            factors = scales.smoothing.view(-1, *[1] * (layer.weight.ndim - 2))
            layer.weight.data /= factors
            layer.input_quantizer.pre_quant_scale = factors
        layer.input_quantizer.amax = torch.tensor(scales.amax)
        layer.input_quantizer.enable()
        layer.weight_quantizer.enable()
    for name, seen in recipe.attentions.items():
        parts = ("q_bmm", "k_bmm", "v_bmm", "softmax")
        for part, amax in zip(parts, [*seen.qkv_amax, torch.tensor(1.0)], strict=True):
            quantizer = unet.get_submodule(f"{name}.{part}_quantizer")
            quantizer.amax = amax
            quantizer.enable()
    return engine


def layer_values(path, inputs, names):
    """What goes into and comes out of each named module in the ONNX graph."""
    model = onnx.load(path)
    producers = {output: node for node in model.graph.node for output in node.output}
    nodes = {node.name: node for node in model.graph.node}

    def before_quantizing(value):
        if value in inputs or producers[value].op_type != "DequantizeLinear":
            return value
        value = producers[producers[value].input[0]].input[0]
        node = producers.get(value)
        return node.input[0] if node and node.input[-1].endswith(".smoothing") else value

    ends = {}
    for name in names:
        attention = name.endswith(("attn1", "attn2"))
        readers = [f"{name}.to_q", f"{name}.to_k"] if attention else [name]
        writer = f"{name}.to_out.0" if attention else name
        first = [nodes.get(f"{r}/Conv") or nodes[f"{r}/MatMul"] for r in readers]
        last = (
            nodes.get(f"{writer}/Conv") or nodes.get(f"{writer}/Add") or nodes[f"{writer}/MatMul"]
        )
        ends[name] = [*(before_quantizing(node.input[0]) for node in first), last.output[0]]
        if name.endswith("ff.net.0.proj"):  # written as two halves
            halves, ends[name][-1] = [last.output[0], f"{name}/Add_1:0"], name
            model.graph.node.append(onnx.helper.make_node("Concat", halves, [name], axis=-1))
    wanted = sorted({value for values in ends.values() for value in values} - inputs.keys())
    model.graph.output.extend(onnx.ValueInfoProto(name=value) for value in wanted)
    session = open_session(model.SerializeToString(), CPU, {})
    arrays = session.run(wanted, {key: x.numpy() for key, x in inputs.items()})
    values = inputs | dict(zip(wanted, map(torch.from_numpy, arrays), strict=True))
    return {name: [values[value] for value in ends[name]] for name in names}


@pytest.mark.parametrize("level", [1, 2, 2.5, 3, 4])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@torch.no_grad()
def test_the_graph_agrees_with_modelopt(precision, level, tmp_path):
    settings = BuildSettings(
        backend="onnxruntime", device="cpu", precision=precision, quant_level=level
    )
    stages = Stages("demo", settings)
    component, recipe = stages.components["unet"], stages.recipe("unet", SHAPES)
    recipe = as_modelopt_can(recipe)
    reference = reference_of(stages, "unet", SHAPES)
    inputs = {name: reference[name] for name in component.inputs}
    theirs, floats = simulated(component, recipe), TorchModule(component, torch.float32, CPU)

    # Layer by layer on the same input, as one value rounded the other way soon spreads to all.
    names = [*recipe.layers, *recipe.attentions]
    values = layer_values(
        export(component, Lowering(Precision.FP32), recipe, tmp_path), inputs, names
    )
    disagreement, quantization = [], []
    for name, (*sources, ours) in values.items():
        disagreement.append(relative_error(ours, theirs.module.get_submodule(name)(*sources)))
        quantization.append(relative_error(ours, floats.module.get_submodule(name)(*sources)))
    disagreement, quantization = torch.tensor(disagreement), torch.tensor(quantization)
    assert disagreement.median() < 1e-5
    assert (disagreement < 0.3 * quantization).all(), (disagreement / quantization).max()
