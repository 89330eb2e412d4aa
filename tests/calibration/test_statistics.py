import json
from functools import reduce

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from bytefusion import BytefusionError
from bytefusion.calibration.effort import PROMPTS, effort_for
from bytefusion.calibration.prompts import read_prompts
from bytefusion.calibration.sensitivity import measure_gains
from bytefusion.calibration.statistics import LayerStatistics, Statistics, sample_size
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.tokens import Tokenizers
from bytefusion.settings import BuildSettings
from bytefusion.store import Store
from synthetic import statistics_of

FORMAT_1 = {
    "bounds": [[-1.0, -2], [3, 4]],
    "bounds_mean": [[-0.5, -1], [2, 3]],
    "bounds_variance": [[0.25, 0.5], [1, 2]],
    "mean": [0.5, -0.5],
    "variance": [1.5, 2.5],
    "sample": [[0.0, 1], [2, 3], [-1, 1]],
    "sample_keys": [0.125, 0.25, 0.5],
    "weight_amax": [0.5, 0.25],
    "gain": [7.0, 8],
}


def write_format(path, version, **changes):
    """Spelled out, as files that users keep must open in every later release."""
    header = {
        "format": version,
        "source": {"unet": "0123"},
        "runs": 3,
        "layers": {"a.conv1": [100, 9000]},
        "attentions": {"a.attn1": [64, 2]},
    }
    tensors = {f"a.conv1/{part}": torch.tensor(x) for part, x in (FORMAT_1 | changes).items()}
    tensors["a.conv1/sample"] = tensors["a.conv1/sample"].bfloat16()
    tensors["a.attn1/qkv_amax"] = torch.tensor([3.0, 4, 5])
    save_file(tensors, path, {"bytefusion.statistics": json.dumps(header)})
    return path


def test_format_1_opens_whole(tmp_path):
    seen = Statistics.load(write_format(tmp_path / "s", 1))
    layer, attention = seen.layers["a.conv1"], seen.attentions["a.attn1"]
    found = [layer.bounds, layer.run_bounds.mean, layer.run_bounds.variance]
    found += [layer.values.mean, layer.values.variance, layer.sample.rows, layer.sample.keys]
    assert [x.tolist() for x in (*found, layer.weight_amax, layer.gain)] == [*FORMAT_1.values()]
    assert (layer.values.count, layer.run_bounds.count, layer.products) == (100, 3, 9000)
    assert attention.qkv_amax.tolist() == [3, 4, 5]
    assert (attention.head_size, attention.halvings) == (64, 2)
    assert (seen.source, seen.runs) == ({"unet": "0123"}, 3)


@given(st.lists(st.integers(1, 400), min_size=1, max_size=6), st.floats(-1e3, 1e3))
def test_merged_batches_give_the_statistics_of_the_whole(sizes, offset):
    inputs = offset + torch.randn(sum(sizes), 3, generator=torch.Generator().manual_seed(0))
    merged = reduce(LayerStatistics.merged, map(statistics_of, inputs.split(sizes)))
    variance, mean = torch.var_mean(inputs.double(), 0, correction=0)
    torch.testing.assert_close(merged.values.mean, mean.float(), atol=1e-3, rtol=0)
    torch.testing.assert_close(merged.values.variance, variance.float(), atol=1e-3, rtol=0)
    assert merged.bounds.equal(torch.stack(inputs.aminmax(dim=0)))
    assert len(merged.sample.rows) <= max(sample_size(3), *sizes)


def test_a_gain_is_the_squared_error_that_unit_noise_causes():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[0].weight.data, model[1].weight.data = (
        torch.diag(torch.tensor([3.0, 1])),
        2 * torch.eye(2),
    )
    gains = measure_gains(model, lambda: model(torch.ones(20_000, 2)), seed=0)
    assert (gains["0"] / 20_000).tolist() == pytest.approx([36, 4], rel=0.05)
    assert (gains["1"] / 20_000).tolist() == pytest.approx([4, 4], rel=0.05)


def test_unusable_files_are_refused_by_cause(tmp_path):
    with pytest.raises(BytefusionError, match="format 99"):
        Statistics.load(write_format(tmp_path / "new", 99))
    with pytest.raises(BytefusionError, match="impossible gain"):
        Statistics.load(write_format(tmp_path / "nan", 1, gain=[1, torch.nan]))
    with pytest.raises(BytefusionError, match="not a whole statistics file"):
        Statistics.load(PROMPTS)


def test_calibration_sees_every_layer(statistics_file):
    seen = Statistics.load(statistics_file)
    assert all(s.values.mean.shape == s.weight_amax.shape for s in seen.layers.values())
    assert all(s.bounds.max() > 0 and s.gain.max() > 0 for s in seen.layers.values())
    assert all(s.qkv_amax.min() > 0 and s.head_size == 32 for s in seen.attentions.values())
    halvings = {name.split(".attentions")[0]: s.halvings for name, s in seen.attentions.items()}
    assert halvings == {
        "down_blocks.1": 1,
        "down_blocks.2": 2,
        "mid_block": 2,
        "up_blocks.0": 2,
        "up_blocks.1": 1,
    }


@pytest.mark.parametrize(
    "content",
    ["a café\nb, c\n", "\ufeffa café\r\nb, c", "\n a  café \n\t\nb, c\n\n", "a\u00a0café\rb, c\r"],
)
def test_prompt_files_as_people_save_them(tmp_path, content):
    (tmp_path / "p").write_bytes(content.encode())
    assert read_prompts(tmp_path / "p") == ["a café", "b, c"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("é".encode("cp1252"), "UTF-8"), ("a".encode("utf-16-le"), "UTF-8"), (b"\n \n", "0 prompts")],
)
def test_bad_prompt_files_name_the_cause(tmp_path, content, cause):
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(BytefusionError, match=cause):
        read_prompts(tmp_path / "p")


def test_all_of_a_users_prompts_are_used_unless_a_size_is_given():
    def prompts(**options):
        settings = BuildSettings(calibration_prompts=[str(n) for n in range(50)], **options)
        return effort_for(open_checkpoint("demo"), settings, gpu=False).prompts

    assert len(prompts()) == 50
    assert prompts(calibration_size=1) == ("0",)
    assert prompts(calibration_size=52)[-3:] == ("49", "0", "1")


def test_our_prompts_fit_even_a_tokenizer_that_spells_every_word():
    tokenizers = Tokenizers(open_checkpoint("demo"), Store())
    assert {len(tokenizers(p)["text_encoder"].ids) for p in read_prompts(PROMPTS)} == {1}
