"""TensorRT's form of attention, run on ONNX Runtime against PyTorch and the plain form."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bytefusion.calibration.scales import choose_scales, expected_bounds, pooled_scales, uncentred
from bytefusion.engines.devices import CPU
from bytefusion.engines.onnxruntime import open_session
from bytefusion.engines.tensorrt.lowering import lowering_for
from bytefusion.graphs.export import export
from bytefusion.graphs.folding import fold
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.operands import Operands, Projection
from bytefusion.graphs.quantize import Quantizer
from bytefusion.models.components import Shapes
from bytefusion.pipelines.checks import reference_of
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings
from oracle import relative_error
from synthetic import statistics_of

WIDTH = 32
QUANTIZER = Quantizer(Precision.INT8, Lowering(Precision.FP32))


def uneven(*shape):
    return torch.randn(shape) * torch.logspace(-0.5, 0.5, shape[0])[torch.randperm(shape[0]), None]


def applied(projection, x):
    operands, scales = projection.operands, projection.scales
    weight = operands.weight.float()
    if scales:
        smoothing, offset = QUANTIZER.affine(scales)
        x = x * (1 if smoothing is None else smoothing) + (0 if offset is None else offset)
        step = QUANTIZER.step(scales.amax)
        x, weight = (x / step).round().clamp(-128, 127) * step, weight * operands.scale.view(-1, 1)
    return torch.nn.functional.linear(x, weight, operands.bias)


def mixed(projections, x):
    q, k, v = (applied(projections[name], x) for name in "qkv")
    return (q @ k.T).softmax(1) @ v


def attention_with(quantized):
    """An input, float projections, and the same with scales for those named."""
    torch.manual_seed(0)
    x = uneven(WIDTH, 200).T + torch.randn(WIDTH)
    floats = {name: Projection(Operands(uneven(WIDTH, WIDTH) / 20, None), None) for name in "qkvo"}
    of_x, of_result = (
        choose_scales([statistics_of(rows)], Precision.INT8)[0] for rows in (x, mixed(floats, x))
    )
    scaled = {n: replace(floats[n], scales=of_result if n == "o" else of_x) for n in quantized}
    return x, floats, floats | scaled


@pytest.mark.parametrize("bare", ["qkv", "q"])
@pytest.mark.parametrize("quantized", ["qkvo", "qkv", "q", "k", "v", "o", "kvo", "qo"])
def test_any_mix_of_precisions_keeps_the_result(quantized, bare):
    x, floats, plain = attention_with(quantized)
    folded = fold(plain, QUANTIZER, bare, None).projections
    actual, expected = (applied(parts["o"], mixed(parts, x)) for parts in (folded, floats))
    assert relative_error(actual, expected) < 0.03
    group = [folded[name].operands for name in bare if name in quantized]
    assert len({operands.scale.item() for operands in group}) <= 1
    assert all(operands.bias is None for operands in group)


def test_rows_that_share_a_scale_each_use_its_whole_range():
    folded = fold(attention_with("qkv")[2], QUANTIZER, "q", None).projections
    assert folded["q"].operands.weight.abs().amax(1).min() > 120


@pytest.mark.parametrize("silent", "qkv")
def test_weights_of_zero_stay_finite_in_fp16(silent):
    plain = attention_with("qkvo")[2]
    plain[silent].operands.weight.zero_()
    folded = fold(plain, Quantizer(Precision.INT8, Lowering(Precision.FP16)), "qkv", None)
    for projection in folded.projections.values():
        assert projection.operands.scale.isfinite().all()
        assert torch.tensor(projection.scales.amax).half().isfinite()


def test_a_pooled_quantizer_clips_nothing():
    torch.manual_seed(0)
    rows = uneven(8, 100).T + 1
    readers = [statistics_of(rows, weight_amax=torch.rand(8) + 0.01) for _ in range(3)]
    scales = pooled_scales([choose_scales([seen], Precision.INT8)[0] for seen in readers])
    reach = ((expected_bounds(readers[0]) - scales.centre) * scales.smoothing).abs().max()
    assert 0.5 * scales.amax < reach < 1.001 * scales.amax


def test_an_uncentred_quantizer_clips_nothing():
    seen = statistics_of(torch.randn(100, 8) + 3 * torch.arange(8))
    scales = uncentred(choose_scales([seen], Precision.INT8)[0])
    assert scales.centre is None
    assert (expected_bounds(seen) * scales.smoothing).abs().max() == pytest.approx(scales.amax)


@pytest.mark.parametrize(
    ("precision", "level", "prompt_projections", "max_error_ratio"),
    [
        # Float K and V remove an error that both forms share, which leaves a larger ratio.
        ("int8", 2.5, "float", 1.4),
        ("int8", 2.5, "quantized", 1.15),
        ("int8", 3, "float", 1.4),
        ("int8", 4, "float", 1.15),
        ("fp8", 4, "float", 1.4),
    ],
)
def test_the_unet_loses_little_more_than_in_the_plain_form(
    precision, level, prompt_projections, max_error_ratio, tmp_path
):
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text(f'[layers]\n"*.attn2.to_[kv]" = "{prompt_projections}"')
    settings = BuildSettings(
        backend="onnxruntime",
        device="cpu",
        precision=precision,
        quant_level=level,
        recipe=recipe_path,
    )
    stages, shapes = Stages("demo", settings), Shapes(1, 16, 16)
    unet, recipe = stages.components["unet"], stages.recipe("unet", shapes)
    # The convolutions' error would hide the attentions'.
    inside = {name: scales for name, scales in recipe.layers.items() if ".attn" in name}
    reference = reference_of(stages, "unet", shapes)
    feeds = {name: reference[name].repeat_interleave(8, 0).numpy() for name in unet.inputs}
    feeds["sample"] = np.random.default_rng(0).standard_normal(feeds["sample"].shape, np.float32)

    def run(lowering, recipe):
        session = open_session(export(unet, lowering, recipe, tmp_path), CPU, {})
        return torch.from_numpy(session.run(None, feeds)[0])

    floats, recipe = run(Lowering(Precision.FP32), None), replace(recipe, layers=inside)
    ours, plain = (
        relative_error(run(lowering, recipe), floats)
        for lowering in (lowering_for(Precision.FP32, recipe.precision), Lowering(Precision.FP32))
    )
    assert ours < max_error_ratio * plain
