"""What TensorRT-RTX compiles our graph to, on a narrow UNet with SDXL's mix of blocks."""

import shutil
from functools import cache

import pytest
import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import Attention

from benchmarks.kernel_counts import counts_of, measure
from bytefusion.calibration.levels import matrix_layers
from bytefusion.calibration.recipe import plan
from bytefusion.calibration.statistics import AttentionRange, Statistics
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.components import Shapes, components_of
from bytefusion.models.modules import skeleton
from bytefusion.models.opening import open_checkpoint
from bytefusion.precision import Precision
from synthetic import statistics_of

pytest.importorskip("tensorrt_rtx")

SHAPES = Shapes(2, 32, 32)
BLOCKS = 16  # for 5 resnets, where SDXL has 70 for 17
LAYOUT = {
    "block_out_channels": [128],
    "down_block_types": ["CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D"],
    "layers_per_block": 1,
    "transformer_layers_per_block": BLOCKS // 4,
    "attention_head_dim": 2,
    "norm_num_groups": 32,
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Gives the counts and the recipe of a configuration."""
    torch.manual_seed(0)
    model = shutil.copytree(DEMO, tmp_path_factory.mktemp("narrow") / "model")
    config = UNet2DConditionModel.load_config(model / "unet") | LAYOUT
    UNet2DConditionModel.from_config(config).save_pretrained(model / "unet")
    unet = components_of(open_checkpoint(model))["unet"]
    module = skeleton(unet)[0]
    layers = {
        name: statistics_of(torch.randn(8, layer.weight.shape[1]) + 1)
        for name, layer in matrix_layers(module).items()
    }
    attentions = {
        name: AttentionRange(1 + torch.rand(3), 64, 0)
        for name, layer in module.named_modules()
        if isinstance(layer, Attention)
    }
    seen = Statistics(layers, attentions, {}, 32)

    @cache
    def compile_one(precision, level=None, plain=False):
        recipe = plan(seen, Precision(precision), level).at(SHAPES) if level else None
        return next(measure(unet, recipe, SHAPES, ["sm89"], plain)), recipe

    return compile_one


def test_fp16_has_fewer_kernels_than_a_plain_export(compiled):
    ours, plain = compiled("fp16")[0], compiled("fp16", plain=True)[0]
    assert ours.step < plain.step
    assert ours.total <= plain.total
    assert ours.step_bytes < plain.step_bytes
    assert ours.attention_types == ("Half",) * 2 * BLOCKS


# Shares of FP16's figures. docs/kernels.md explains why INT8 moves more bytes.
@pytest.mark.parametrize(
    ("precision", "level", "attention", "step", "total", "moved"),
    [
        ("int8", 2.5, "Half", 1.1, 1.1, 1.09),
        ("int8", 3, "Half", 1.1, 1.1, 1.09),
        ("fp8", 4, "FP8", 1.1, 1.1, 1),
    ],
)
def test_8_bits_stay_near_fp16(compiled, precision, level, attention, step, total, moved):
    (counts, recipe), fp16 = compiled(precision, level), compiled("fp16")[0]
    assert counts.step <= step * fp16.step
    assert counts.total <= total * fp16.total
    assert counts.step_bytes < moved * fp16.step_bytes
    assert counts.eight_bit_layers == recipe.layers.keys()
    assert counts.attention_types == (attention,) * 2 * BLOCKS


def test_bytes_are_those_of_each_steps_activations():
    def tensor(dimensions, datatype):
        return f"[ {{ Name: x, Dimensions: {dimensions}, Strides: [1], Datatype: {datatype} }}]"

    kernel = (
        f"Name: k, LayerType: gemm, Inputs: {tensor('[2,3]', 'Int8')}, "
        f"Constants: {tensor('[3,5]', 'Int8')}, Outputs: {tensor('[2,5]', 'Half')}, "
        "Metadata: [ONNX Layer: a.b/MatMul][ONNX Layer: a.c/Add]"
    )
    counts = counts_of([kernel] * 3, per_prompt=1)
    assert (counts.step, counts.total, counts.step_bytes) == (2, 3, 2 * (6 + 20))
    assert counts.eight_bit_layers == {"a.b"}
