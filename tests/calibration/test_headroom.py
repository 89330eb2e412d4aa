"""The ranges that a recipe covers beyond those that calibration saw."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bytefusion.calibration.headroom import add_headroom
from bytefusion.calibration.moments import Moments
from bytefusion.calibration.recipe import plan
from bytefusion.calibration.scales import expected_bounds
from bytefusion.calibration.statistics import AttentionRange, Statistics
from bytefusion.precision import Precision
from synthetic import statistics_of

UNIT_INPUTS = torch.tensor([[-1.0], [1.0]]).expand(2, 32)
QKV_AMAX = torch.tensor([5.0, 3.0, 2.0])


def create_statistics(name, inputs=UNIT_INPUTS, weight_amax=None, prompts=range(36)):
    """Statistics of one layer, whose bounds varied by 10% between runs."""
    layer = statistics_of(inputs, weight_amax)
    layer = replace(layer, run_bounds=Moments(36, layer.bounds, (0.1 * layer.bounds) ** 2))
    attentions = {f"b.attn{index}": AttentionRange(QKV_AMAX, 64, 0) for index in (1, 2)}
    return Statistics({name: layer}, attentions, {"prompts": [*map(str, prompts)]}, 36)


def get_expected_bounds(statistics, precision=Precision.INT8):
    (layer,) = add_headroom(statistics, precision).layers.values()
    return expected_bounds(layer)


@pytest.mark.parametrize(("precision", "format_factor"), [(Precision.INT8, 1), (Precision.FP8, 2)])
@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("b.conv1", 1),
        ("b.attn2.to_q", 1),
        ("b.ff.net.0.proj", 1),
        ("b.ff.net.2", 1.5),
        ("b.attn1.to_out.0", 1.5),
        ("b.upsamplers.0.conv", 1.5),
        ("b.proj_out", 2.5),
        ("b.attn2.to_v", 4),
        ("b.attn2.to_out.0", 8),  # a prompt weight of 4, times V's amax of 2
    ],
)
def test_range_factor_of_each_layer_kind(name, factor, precision, format_factor):
    statistics = create_statistics(name)
    expected = factor * format_factor * expected_bounds(statistics.layers[name])
    torch.testing.assert_close(get_expected_bounds(statistics, precision), expected)


def test_repeated_prompts_count_once():
    statistics = create_statistics("b.ff.net.2", prompts=[0, 1, 2, 3] * 9)
    expected = 2.5 * expected_bounds(statistics.layers["b.ff.net.2"])
    torch.testing.assert_close(get_expected_bounds(statistics), expected)


def test_statistics_without_prompts_are_unchanged():
    statistics = create_statistics("b.upsamplers.0.conv", prompts=[])
    expected = expected_bounds(statistics.layers["b.upsamplers.0.conv"])
    assert torch.equal(get_expected_bounds(statistics), expected)


def test_cross_attention_keys_and_values_cover_the_largest_prompt_weight():
    attentions = add_headroom(create_statistics("b.conv1"), Precision.INT8).attentions
    assert attentions["b.attn1"].qkv_amax.tolist() == [5, 3, 2]
    assert attentions["b.attn2"].qkv_amax.tolist() == [5, 12, 8]


def test_an_inactive_channel_gets_half_of_the_typical_range():
    inputs = UNIT_INPUTS.clone()
    inputs[:, 0] = 0
    layers = add_headroom(create_statistics("b.ff.net.2", inputs), Precision.INT8).layers
    assert layers["b.ff.net.2"].bounds[:, :2].tolist() == [[-0.75, -1.5], [0.75, 1.5]]


def test_an_outlier_channel_does_not_widen_the_other_channels():
    inputs = UNIT_INPUTS.clone()
    inputs[:, 0] *= 100
    actual = get_expected_bounds(create_statistics("b.ff.net.2", inputs))
    expected = get_expected_bounds(create_statistics("b.ff.net.2"))
    torch.testing.assert_close(actual[:, 1:], expected[:, 1:])


@given(st.integers(0, 999), st.sampled_from(["b.conv1", "b.ff.net.2", "b.proj_out"]))
def test_ranges_are_invariant_to_rescaling_channels_against_their_weights(seed, name):
    torch.manual_seed(seed)
    inputs = torch.randn(50, 32) * (0.1 + torch.rand(32))
    weight_amax = 0.5 + torch.rand(32)
    factors = 2.0 ** torch.randint(0, 7, (32,))
    original = create_statistics(name, inputs, weight_amax)
    rescaled = create_statistics(name, inputs * factors, weight_amax / factors)
    torch.testing.assert_close(
        get_expected_bounds(rescaled), get_expected_bounds(original) * factors
    )


def test_an_all_zero_cross_attention_output_gets_finite_scales():
    statistics = create_statistics("b.attn2.to_out.0", torch.zeros(2, 32))
    (scales,) = plan(statistics, Precision.INT8, 3).layers.values()
    assert scales.amax > 0
    assert scales.smoothing.half().isfinite().all()


@pytest.mark.parametrize("prompts", [(), range(36)])
def test_a_convolutions_range_includes_its_zero_padding(prompts):
    statistics = create_statistics("b.conv1", UNIT_INPUTS + 10, prompts=prompts)
    assert (expected_bounds(statistics.layers["b.conv1"])[0] > 0).all()
    assert (get_expected_bounds(statistics)[0] <= 0).all()
