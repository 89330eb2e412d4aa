import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from bytefusion import BytefusionError, compare
from bytefusion.calibration.effort import PROMPTS as CALIBRATION_PROMPTS
from bytefusion.calibration.prompts import fingerprint, read_prompts
from bytefusion.calibration.statistics import Statistics
from bytefusion.models.opening import open_checkpoint
from bytefusion.workflows.compare import PROMPTS
from oracle import PROMPT, psnr
from synthetic import narrowed

QUICK = ["--model", "demo", "--device", "cpu", "--perceptual-model", "none", "--steps", 10]


def test_scores_are_those_of_the_pipelines_own_images(demo):
    options = {"steps": 4, "seed": 3, "batch_count": 2}
    found = compare(
        "demo",
        ["int8", "fp32"],
        [PROMPT],
        reference="fp32",
        perceptual_model=None,
        device="cpu",
        **options,
    )
    pairs = (demo(precision=p)(PROMPT, **options).images for p in ("fp32", "int8"))
    int8, fp32 = found.configurations
    assert [score.psnr for score in int8.scores] == pytest.approx(list(map(psnr, *pairs)), abs=0.01)
    assert [score.seed for score in int8.scores] == [3, 4]
    assert fp32.summary()["psnr"] == {"mean": 100, "worst": 100}
    assert int8.quantized_layers > 100 > fp32.quantized_layers
    assert int8.unet_bytes < fp32.unet_bytes


def test_the_page_stands_alone_and_keeps_text_as_text(cli):
    Path("<i>.toml").write_text('precision = "int8"')
    words = ["compare", "red <b>ring</b>", "--config", "<i>.toml", *QUICK, "--report", "r.json"]
    result = cli(*words)
    assert result.exit_code == 0, result.output
    report = json.loads(Path("r.json").read_text())
    page = Path(report["page"]).read_text()
    assert "red &lt;b&gt;ring&lt;/b&gt;" in page
    assert not re.search("<[bi]>", page)
    assert set(re.findall(r'(?:src="|href="|url\()(.{5})', page)) == {"data:"}
    mean = f"{report['configurations'][0]['psnr']['mean']:.1f}"
    assert mean in page
    assert mean in result.output


def test_one_wrong_scale_fails_min_psnr(cli, statistics_file):
    seen, name = Statistics.load(statistics_file), "up_blocks.1.upsamplers.0.conv"
    replace(seen, layers={**seen.layers, name: narrowed(seen.layers[name], 8)}).save(Path("wrong"))
    words = ["compare", "--int8", *QUICK, "--min-psnr", 44]
    assert cli(*words).exit_code == 0
    result = cli(*words, "--statistics", "wrong")
    assert result.exit_code == 1
    assert "below the floor of 44" in result.output


def test_it_never_scores_on_calibration_prompts():
    card = open_checkpoint("demo").card
    for ours, calibration in (
        (read_prompts(PROMPTS), read_prompts(CALIBRATION_PROMPTS)),
        (card["comparison_prompts"], card["calibration_prompts"]),
    ):
        assert set(map(fingerprint, ours)).isdisjoint(map(fingerprint, calibration))
    with pytest.raises(BytefusionError, match="also a calibration prompt"):
        compare("demo", ["int8"], [card["calibration_prompts"][0].upper()])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--config int4", "is not a configuration"),
        ("--config int8:7", "There is no int8:7"),
        ("--config absent.toml", "Cannot read the recipe"),
        ("--reference int8", "one of fp32, fp16, bf16"),
        ("--min-psnr nan", "number of decibels"),
        ("--fp16 --quant-level 3", "goes with --int8"),
        ("--batch-count 100", "compare takes 1,024"),
        ("--backend onnxruntime --fp32 --bf16", "does not run BF16"),
        (str(PROMPTS), "use --prompts"),
        ("red --prompts p.txt", "not both"),
    ],
)
def test_bad_input_is_one_message_before_any_work(cli, words, message):
    result = cli("compare", *QUICK, "--cache-dir", "c", *words.split())
    assert result.exit_code != 0
    assert message in result.output
    assert not list(Path().glob("c/*/*/manifest.json"))
