from collections import Counter

import onnx
import pytest
import torch
from diffusers import UNet2DConditionModel

from bytefusion import BytefusionError
from bytefusion.calibration.recipe import by_transformer
from bytefusion.engines.devices import CPU
from bytefusion.engines.onnxruntime import open_session
from bytefusion.engines.tensorrt.lowering import get_classic_lowering, lowering_for
from bytefusion.graphs.export import export
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import Shapes, components_of
from bytefusion.models.modules import TorchModule
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings
from oracle import relative_error, scale_weights

NAMES = ["text_encoder", "text_encoder_2", "unet", "vae_decoder", "vae_encoder"]
PLAIN, TENSORRT = Lowering(Precision.FP32), lowering_for(Precision.FP32, Precision.FP32)
CLASSIC_TENSORRT = get_classic_lowering(Precision.FP32, Precision.FP32)


def assert_one_graph_matches_pytorch(model, name, folder, sizes, lowering=PLAIN):
    component = components_of(open_checkpoint(model))[name]
    session = open_session(export(component, lowering, None, folder), CPU, {})
    module = TorchModule(component, torch.float32, CPU)
    torch.manual_seed(0)
    for shapes in sizes:
        inputs = {key: torch.randn(component.shape(key, shapes)) for key in component.inputs}
        if "input_ids" in inputs:
            inputs["input_ids"] = torch.randint_like(inputs["input_ids"], 600).int()
        outputs = session.run(list(component.outputs), {k: x.numpy() for k, x in inputs.items()})
        for actual, (key, expected) in zip(outputs, module(inputs).items(), strict=True):
            assert actual.shape == component.shape(key, shapes)
            assert relative_error(torch.from_numpy(actual), expected) < 1e-3


@pytest.mark.parametrize(
    ("name", "lowering"),
    [*((n, PLAIN) for n in NAMES), ("unet", TENSORRT), ("unet", CLASSIC_TENSORRT)],
)
def test_one_export_serves_every_shape(name, lowering, tmp_path):
    sizes = [Shapes(1, 16, 16), Shapes(3, 17, 16, 154), Shapes(2, 15, 18), Shapes(1, 1, 3)]
    assert_one_graph_matches_pytorch("demo", name, tmp_path, sizes, lowering)


def test_the_unet_takes_1920x1080_and_1536x640(tmp_path):
    sizes = [Shapes(1, 135, 240), Shapes(1, 80, 192)]
    assert_one_graph_matches_pytorch("demo", "unet", tmp_path, sizes)


def test_pooling_follows_a_modern_end_token(model, edit_json, tmp_path):
    edit_json(model / "text_encoder_2/config.json", eos_token_id=5)
    assert_one_graph_matches_pytorch(model, "text_encoder_2", tmp_path, [Shapes(40)])


@pytest.mark.parametrize(
    "changes",
    [
        {"use_linear_projection": False},
        {"mid_block_type": "UNetMidBlock2D"},
        {"mid_block_type": None},
    ],
    ids=str,
)
def test_distilled_layouts_export_too(model, tmp_path, changes):
    config = UNet2DConditionModel.load_config(model / "unet") | {"layers_per_block": 1}
    UNet2DConditionModel.from_config(config | changes).save_pretrained(model / "unet")
    for lowering in (PLAIN, TENSORRT):
        assert_one_graph_matches_pytorch(model, "unet", tmp_path, [Shapes(2, 9, 12)], lowering)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["vae_decoder", "vae_encoder"])
def test_the_real_vae_agrees(real_vae, tmp_path, name):
    assert_one_graph_matches_pytorch(real_vae, name, tmp_path, [Shapes(1, 9, 12)])


def exported(name, **options):
    stages = Stages("demo", BuildSettings(backend="tensorrt", **options), building=False)
    return stages.onnx(name, Shapes(2, 16, 16)), stages.recipe(name, Shapes(2, 16, 16))


@pytest.mark.parametrize(("backend", "rank"), [("tensorrt", 4), ("tensorrt-rtx", 3)])
def test_classic_tensorrt_gets_4d_attention(backend, rank):
    stages = Stages("demo", BuildSettings(backend=backend, precision="fp16"), building=False)
    nodes = onnx.load(stages.onnx("unet", Shapes()).path, load_external_data=False).graph.node
    producers = {output: node for node in nodes for output in node.output}
    score_nodes = [producers[node.input[0]] for node in nodes if node.op_type == "Softmax"]
    transposes = [producers[name] for node in score_nodes for name in node.input]
    assert [len(node.attribute[0].ints) for node in transposes] == [rank] * 2 * 34


@pytest.mark.parametrize("precision", list(Precision))
def test_files_are_standard_onnx_with_nothing_random(precision):
    for name in ["unet"] if precision.quantized else NAMES:
        path = exported(name, precision=precision)[0].path
        onnx.checker.check_model(path, full_check=True)
        nodes = onnx.load(path, load_external_data=False).graph.node
        assert {node.domain for node in nodes} == {""}
        assert not [node for node in nodes if "Random" in node.op_type]


@pytest.mark.parametrize("level", [1, 2, 2.5, 3, 4])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_the_graph_quantizes_exactly_the_recipe(precision, level):
    artifact, recipe = exported("unet", precision=precision, quant_level=level)
    graph = onnx.load(artifact.path).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    eight_bit = onnx.TensorProto.INT8 if precision == "int8" else onnx.TensorProto.FLOAT8E4M3FN
    stored = {name for name, t in tensors.items() if t.data_type == eight_bit and t.dims}
    # A product that serves several layers is named after each, and its weight after the first.
    weights = {node.output[0]: node.input[0] for node in graph.node}
    computed = set()
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul"):
            weight = weights.get(node.input[1], "")
            if weights.get(weight, weight) in stored:
                computed |= {name.partition("/")[0] for name in node.name.split("+")}
    assert computed == recipe.layers.keys()
    # An attention has one for its inputs and one for its softmax, but shares one for the prompt's.
    in_attention = 2 * len(recipe.attentions) + len(by_transformer(recipe.attentions))
    quantizers = len(set(recipe.with_pooled_prompts().layers.values())) + in_attention
    operators = Counter(node.op_type for node in graph.node)
    assert operators["QuantizeLinear"] == quantizers
    assert operators["DequantizeLinear"] == quantizers + len(stored)
    for node in graph.node:
        if node.op_type == "DequantizeLinear":
            scale = onnx.numpy_helper.to_array(tensors[node.input[1]])
            assert ((scale > 0) & (scale < 1e3)).all()


def test_8_bit_weights_shrink_the_file():
    small, full = (
        exported("unet", precision="int8", quant_level=3),
        exported("unet", precision="fp16"),
    )
    weights = [(made.folder / "model.onnx.data").stat().st_size for made, _ in (small, full)]
    assert weights[0] < 0.6 * weights[1]


def test_nan_weights_are_refused_by_name(model, tmp_path):
    scale_weights(model, "unet", {"conv_out.weight": torch.nan})
    with pytest.raises(BytefusionError, match=r"conv_out\.weight holds NaN"):
        export(
            components_of(open_checkpoint(model))["unet"], Lowering(Precision.FP32), None, tmp_path
        )
