from pathlib import Path

import pytest
import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from torch import nn

from benchmarks.checkpoint import UNET
from bytefusion.calibration.levels import attention_obstacle
from bytefusion.calibration.recipe import SENSITIVE, UNBOUNDED_INPUT, plan
from bytefusion.calibration.statistics import AttentionRange, Statistics
from bytefusion.models.components import Shapes
from bytefusion.precision import Precision
from bytefusion.recipe_file import RecipeFile
from synthetic import statistics_of

INPUTS = torch.tensor([[-1.0, -2], [1, 2]])


@pytest.fixture(scope="module")
def sdxl():
    """SDXL's true module tree, and flat statistics for it."""
    with torch.device("meta"):
        unet = UNet2DConditionModel(**UNET)
    layers, attentions = {}, {}
    for name, module in unet.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            layers[name] = statistics_of(INPUTS)
        elif isinstance(module, Attention):
            attentions[name] = AttentionRange(torch.ones(3), 64, module.heads // 10)
    return unet, Statistics(layers, attentions, {}, 1)


def layers_added_by_level(unet):
    """Taken from the modules' types, where the product goes by their names."""
    names = {module: name for name, module in unet.named_modules()}
    added = {1: [], 2: [], 2.5: [], 3: []}
    for module in names:
        match type(module).__name__:
            case "ResnetBlock2D":
                added[1] += [module.conv1, module.conv2]
            case "Downsample2D" | "Upsample2D":
                added[1] += [module.conv]
            case "FeedForward":
                added[2] += [module.net[0].proj, module.net[2]]
            case "Attention":
                added[2.5] += [module.to_q]
                if not module.is_cross_attention:
                    added[2.5] += [module.to_k, module.to_v]
                added[3] += [module.to_out[0]]
            case "Transformer2DModel":
                added[3] += [module.proj_in, module.proj_out]
    return {level: {names[module] for module in modules} for level, modules in added.items()}


@pytest.mark.parametrize("precision", [Precision.INT8, Precision.FP8])
@pytest.mark.parametrize(("level", "count"), [(1, 38), (2, 178), (2.5, 458), (3, 620), (4, 620)])
def test_each_level_has_its_exact_layers(sdxl, precision, level, count):
    unet, statistics = sdxl
    expected = [names for at, names in layers_added_by_level(unet).items() if at <= level]
    recipe = plan(statistics, precision, level)
    assert set(recipe.layers) == set().union(*expected)
    assert len(recipe.layers) == count
    assert len(recipe.attentions) == (140 if level == 4 else 0)
    listed = [*recipe.layers, *recipe.attentions, *recipe.float_layers]
    assert sorted(listed) == sorted([*statistics.layers, *statistics.attentions])


@pytest.mark.parametrize(
    ("precision", "pixels", "limit", "blocks"),
    [
        (Precision.INT8, 512, None, 60),
        (Precision.INT8, 1024, None, 0),
        (Precision.INT8, 1024, 1024, 60),
        (Precision.INT8, 256, 76, 30),  # self-attention only: the prompt has 77 tokens
        (Precision.FP8, 1024, None, 70),
        (Precision.FP8, 1024, 1024, 60),
    ],
)
def test_the_attention_rule_on_sdxl(sdxl, precision, pixels, limit, blocks):
    whole = plan(sdxl[1], precision, 4)
    recipe = whole.at(Shapes(2, pixels // 8, pixels // 8), limit)
    assert len(recipe.attentions) == 2 * blocks
    for name in whole.attentions.keys() - recipe.attentions.keys():
        assert "tokens is past --mha-max-seq-len" in recipe.float_layers[name]


@pytest.mark.parametrize(
    ("precision", "head", "tokens", "fuses"),
    [
        (Precision.INT8, 64, 512, True),
        (Precision.INT8, 64, 513, False),
        (Precision.INT8, 128, 64, False),
        (Precision.FP8, 128, 32, True),
        (Precision.FP8, 64, 31, False),
        (Precision.FP8, 40, 64, False),
        (Precision.FP8, 16, 64, False),
    ],
)
def test_the_edges_of_the_attention_rule(precision, head, tokens, fuses):
    assert (attention_obstacle(precision, head, tokens, None) is None) == fuses


def test_silent_channels_get_finite_scales():
    silent = statistics_of(torch.tensor([[0.0, 0, 5], [0, 0, 0]]), torch.tensor([0.0, 1, 0]))
    dead = statistics_of(torch.zeros(2, 3), torch.zeros(3))
    recipe = plan(Statistics({"a.conv1": silent, "a.conv2": dead}, {}, {}, 1), Precision.INT8, 1)
    for scales in recipe.layers.values():
        assert ((scales.smoothing > 0) & scales.smoothing.half().isfinite()).all()


def sensitive_layers(gains, keep_sensitive=True, **patterns):
    """Of 100 convolutions of one size, the first with these gains."""
    gains = [*gains, *[1] * (100 - len(gains))]
    layers = {f"b{i}.conv1": statistics_of(INPUTS, gain=gain) for i, gain in enumerate(gains)}
    edits = RecipeFile(Path(), None, None, keep_sensitive, patterns)
    recipe = plan(Statistics(layers, {}, {}, 1), Precision.INT8, 1, edits)
    assert recipe.layers.keys().isdisjoint(recipe.float_layers)
    return [name[:-6] for name, why in recipe.float_layers.items() if why == SENSITIVE]


def test_only_layers_that_are_worth_it_stay_float():
    assert sensitive_layers([]) == []
    assert sensitive_layers([1.5, 50]) == ["b1"]


def test_float_exceptions_take_at_most_6_percent_of_the_arithmetic():
    assert sensitive_layers(range(100, 110)) == ["b9", "b8", "b7", "b6", "b5", "b4"]


def test_a_recipe_file_turns_the_exceptions_off():
    assert sensitive_layers([50, 60], keep_sensitive=False) == []
    assert sensitive_layers([50, 60], b1=True) == ["b0"]


def test_float_overrides_do_not_quantize_a_sensitive_layer():
    assert sensitive_layers([50, 60], **{"b[1-9]?": False}) == ["b0", "b1"]


def test_overrides_move_layers_in_both_directions(sdxl):
    patterns = {"mid_block": False, "mid_block.*.proj_in": True}
    recipe = plan(sdxl[1], Precision.INT8, 1, RecipeFile(Path(), None, None, True, patterns))
    assert [n for n in recipe.layers if "mid_block" in n] == ["mid_block.attentions.0.proj_in"]
    assert recipe.float_layers["mid_block.resnets.0.conv1"] == "float in the recipe file"


def test_prompt_projections_are_float_unless_a_recipe_file_quantizes_them(sdxl):
    edits = RecipeFile(Path(), None, None, True, {"mid_block.*.attn2.to_[kv]": True})
    recipe = plan(sdxl[1], Precision.INT8, 3, edits)
    projections = [name for name in sdxl[1].layers if name.endswith(("attn2.to_k", "attn2.to_v"))]
    reasons = [recipe.float_layers.get(name) for name in projections]
    assert reasons == [None if "mid_block" in name else UNBOUNDED_INPUT for name in projections]
    assert reasons.count(UNBOUNDED_INPUT) == 120


def test_an_attention_stays_float_with_its_output_projection(sdxl):
    edits = RecipeFile(Path(), None, None, True, {"mid_block.*attn1.to_out.0": False})
    assert len(plan(sdxl[1], Precision.FP8, 4, edits).at(Shapes(2, 64, 64)).attentions) == 130
