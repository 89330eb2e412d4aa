"""The engines, images and scores are real. The times are set here, as real ones are noisy."""

import json
import shlex
from dataclasses import replace

import pytest

from bytefusion import BytefusionError, compare, tune
from bytefusion.engines.openvino import OpenVINO
from bytefusion.recipe_file import read_recipe
from bytefusion.reports.tuning import Trial, Tuning
from bytefusion.workflows import tune as module
from oracle import PROMPT

OPTIONS = {"backend": "openvino", "float_precision": "fp32", "steps": 4}
# The only groups that gain from 8 bits on this made-up machine.
FAST = ("up_blocks.2.resnets.0", "up_blocks.1.resnets.2", "mid_block.resnets.0")


@pytest.fixture
def clock(monkeypatch):
    """Tries one level. Float takes 100 ms, and 8 bits what the test says for their patterns."""
    draw = module._Search._draw

    def time_kernels(self, job, folder, inputs, calls):
        def ms(kernel):
            fast = any(name.startswith(FAST) for name in kernel.modules)
            return 1.0 if job.recipe() is None else 0.01 if fast or not kernel.modules else 9.0

        return [[(kernel, ms(kernel)) for kernel in self.describe(job, folder).kernels]]

    def set_times(ms):
        def timed(self, name, stages):
            edits = stages.settings.edits
            taken = ms(edits.patterns) if edits else 100
            return replace(draw(self, name, stages), ms=taken)

        monkeypatch.setattr(module._Search, "_draw", timed)

    monkeypatch.setattr(module, "LEVELS", (1,))
    monkeypatch.setattr(OpenVINO, "time_kernels", time_kernels)
    return set_times


def test_groups_go_to_float_for_speed_and_then_for_quality(clock, tmp_path):
    def scored(text):
        (path := tmp_path / "r.toml").write_text(text)
        found = compare("demo", path, [PROMPT], perceptual_model=None, **options)
        return found.configurations[0].summary()["psnr"]["mean"]

    # In a single image, two layers' errors can cancel.
    options = OPTIONS | {"engine_dir": tmp_path / "engines", "batch_count": 8}
    only_fast = "".join(f'"{group}.conv*" = "quantized"\n' for group in FAST)
    floor = scored(f'precision = "int8"\n[layers]\n"*" = "float"\n{only_fast}') + 1
    before = set(tmp_path.glob("engines/unet-*"))
    clock(lambda floats: 50 + len(floats) if floats else 90)
    tuning = tune("demo", [PROMPT], min_psnr=floor, **options)
    _, whole, faster, *better = tuning.trials
    assert whole.name == "INT8 level 1" and '"down_blocks.1.resnets.0" = "float"' in faster.recipe
    assert not any(group in faster.recipe for group in FAST)
    assert tuning.best in better
    passing = [trial for trial in tuning.trials if trial.holds(floor)]
    assert tuning.best.ms_per_image == min(trial.ms_per_image for trial in passing) < 100
    after = set(tmp_path.glob("engines/unet-*"))
    assert before < after and len(after - before) == 1, "only the winner's engine is added"

    assert scored(tuning.recipe) == pytest.approx(tuning.best.psnr)


def test_the_answer_may_be_float_and_its_command_runs(clock, cli, tmp_path, monkeypatch):
    clock(lambda _: 99)
    monkeypatch.setattr(OpenVINO, "describes", False)
    (tmp_path / "my out").mkdir()
    (tmp_path / "my out/recipe.toml").write_text("mine")
    options = ["--backend", "openvino", "--float-precision", "fp32", "--steps", 4]
    result = cli(
        "tune", PROMPT, "--model", "demo", *options, "--output-dir", "my out", "--report", "r.json"
    )
    assert result.exit_code == 0, result.output
    assert "FP32 is the answer: no 8-bit recipe is clearly faster" in result.output
    assert "chosen by their quality alone" in result.output
    assert (tmp_path / "my out/recipe.toml").read_text() == "mine"
    assert json.loads((tmp_path / "r.json").read_text())["recipe"].endswith("recipe-2.toml")
    drawn = cli(*shlex.split(result.output.splitlines()[-1])[1:])
    assert "demo in FP32, for openvino" in drawn.output
    assert drawn.exit_code == 0 and "Warning" not in drawn.output


def test_a_second_timing_that_disagrees_is_noted_in_the_recipe(clock, monkeypatch):
    monkeypatch.setattr(OpenVINO, "describes", False)
    times = iter([90, 105])
    clock(lambda _: next(times))
    tuning = tune("demo", [PROMPT], min_psnr=0, **OPTIONS)
    assert tuning.best.name == "INT8 level 1" and "may be chance" in tuning.recipe


def test_a_recipe_that_fails_or_misses_the_floor_never_wins(tmp_path):
    trials = [
        Trial("FP16", 'precision = "fp16"', 100),
        Trial("broken", "", failure="it gave NaN"),
        Trial("rough", "", 40, 29.9, 20),
    ]
    tuning = Tuning("a name\nlevel = 3\x00", "tensorrt", 30, trials)
    assert "both faster and holds 30 dB" in tuning.conclusion
    assert "it gave NaN" in str(tuning)
    (tmp_path / "r.toml").write_text(tuning.recipe)
    assert read_recipe(tmp_path / "r.toml").level is None
    assert replace(tuning, min_psnr=29).best.name == "rough"


def test_float_is_not_the_answer_when_nothing_else_was_measured(clock):
    def ms(_):
        raise BytefusionError("The disk is full.")

    clock(ms)
    with pytest.raises(BytefusionError, match=r"No 8-bit recipe could be measured\. The disk"):
        tune("demo", [PROMPT], **OPTIONS)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--output", "mine.toml"], "would overwrite mine.toml"),
        (["--min-psnr", "nan"], "--min-psnr is from 0 to 100"),
        (["--fp16"], "--float-precision sets the float"),
        (["--quant-level", 3], "takes no --quant-level"),
        (["--target", "sm89"], "takes no --target"),
        (["--fast"], "takes no --fast"),
        (["--height", 100], "not a multiple of 8"),
    ],
)
def test_wrong_input_is_refused_before_any_work(cli, tmp_path, words, cause):
    (tmp_path / "mine.toml").write_text("level = 3")
    result = cli("tune", "--cache-dir", "c", *words)
    assert result.exit_code == 1 and cause in result.output
    assert (tmp_path / "mine.toml").read_text() == "level = 3"
    assert not list(tmp_path.glob("c/[es]*"))
