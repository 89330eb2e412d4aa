import json
import sys
from pathlib import Path

import pytest
from PIL import Image

from demo_model.scenes import Scene, read
from oracle import PROMPT, assert_alike, stock_images


def report_of(result):
    assert result.exit_code == 0, result.output
    return json.loads(Path("r.json").read_text())


def test_the_main_job(cli):
    result = cli(
        "txt2img", "--int8", "--quant-level", "2.5", "--device", "cpu", "--report", "r.json"
    )
    report = report_of(result)
    for line in ("bundled demo model", "UNet x 20", "Pipeline", "images/s on openvino"):
        assert line in result.output
    assert [m["name"] for m in report["modules"]] == ["CLIP", "CLIP 2", "UNet", "VAE-Dec", "Other"]
    assert sum(m["ms"] for m in report["modules"]) == pytest.approx(report["pipeline_ms"])
    assert (report["modules"][2]["precision"], report["modules"][2]["calls"]) == ("INT8", 20)
    recipe = report["quantization"]
    kept = [name for name, why in recipe["float_layers"].items() if why == "sensitive"]
    assert len(recipe["layers"]) == 140 - len(kept)
    halved = sum(name.endswith("ff.net.0.proj") for name in recipe["layers"])
    assert report["unet_kernels"]["eight_bit"] == len(recipe["layers"]) + halved
    assert f"{len(kept)} sensitive layers stay float" in result.output
    assert 0 < sum(recipe["sensitivity"][name]["arithmetic"] for name in kept) <= 0.06
    with Image.open(*report["images"]) as image:
        assert read(image) == Scene("star", "yellow", "blue")
        assert image.text["parameters"].startswith(
            "a large yellow star on blue\nSteps: 20, Sampler: Euler, CFG scale: 2, Seed: 0, "
            "Size: 128x128, Model: demo"
        )


def test_demodiffusions_flags_work_and_nothing_is_overwritten(cli):
    words = [
        "txt2img",
        PROMPT,
        "--version",
        "demo",
        "--onnx-dir",
        "A",
        "--engine-dir",
        "B",
        "--int8",
    ]
    words += ["--quantization-level", 3, "--denoising-steps", 5, "--scheduler", "EulerA"]
    first, second = (report_of(cli(*words, "--report", "r.json")) for _ in range(2))
    assert first["images"] != second["images"]
    assert list(Path("A").glob("unet-int8-*/model.onnx"))
    assert list(Path("B").glob("unet-int8-*/engine.*"))
    assert_alike([Image.open(*first["images"])], stock_images(steps=5, scheduler="EulerA"), 22)


def test_the_stages_run_on_their_own_and_statistics_move(cli):
    here = ["--model", "demo", "--device", "cpu"]
    for _ in range(2):  # it may replace its own file
        assert cli("calibrate", *here, "--output", "s.safetensors").exit_code == 0
    there = [
        *here,
        "--int8",
        "--statistics",
        "s.safetensors",
        "--cache-dir",
        "c",
        "--report",
        "r.json",
    ]
    exported = report_of(cli("export", *there))
    assert set(exported["setup_ms"]) == {"export"}
    assert len(exported["artifacts"]) == 5
    for artifact in exported["artifacts"]:
        files = Path(artifact["path"]).parent.glob("*.onnx*")
        assert artifact["bytes"] == sum(file.stat().st_size for file in files)
    assert set(report_of(cli("build", *there))["setup_ms"]) == {"build"}
    assert set(report_of(cli("txt2img", *there))["setup_ms"]) == {"reference", "load", "first call"}

    # How many expected errors are stored depends on the CPU's native float format.
    artifact_count = len(list(Path("c").glob("*/*/manifest.json")))
    assert artifact_count >= 17
    assert f"{artifact_count} artifacts" in cli("cache", "list", "--cache-dir", "c").output
    assert "Removed 0 artifacts" in cli("cache", "prune", "--cache-dir", "c").output
    prune_output = cli("cache", "prune", "--all", "--cache-dir", "c").output
    assert f"Removed {artifact_count} artifacts" in prune_output


def test_a_range_is_built_once_and_drawn_from_in_tiles_with_little_memory(cli, monkeypatch):
    monkeypatch.setattr("bytefusion.engines.pytorch.PyTorch.shape_independent", False)
    here = ["--model", "demo", "--backend", "torch", "--device", "cpu", "--fp32"]
    here += ["--engine-dir", "e", "--vae-tile", 256, "--report", "r.json"]
    built = cli("build", *here, "--height", "128-512", "--width", "128,320", "--batch-size", "1-4")
    assert "unet is dynamic: width 128-320, height 128-512, batch 2-8" in built.output
    spans = {made["component"]: made.get("span") for made in report_of(built)["artifacts"]}
    assert [spans[name]["high"]["batch"] for name in ("unet", "vae_decoder")] == [8, 1]
    drawn = cli("txt2img", *here, "--height", 264, "--width", 320, "--steps", 1, "--low-vram")
    report = report_of(drawn)
    assert "Using UNet's dynamic engine" in drawn.output
    assert "Decoding in tiles of 256 px" in drawn.output
    assert (report["vae_tile"], "build" in report["setup_ms"]) == (256, False)


def test_level_4_says_why_an_attention_stays_float(cli):
    size = ["--height", 512, "--width", 512]
    result = cli("export", "--model", "demo", "--int8", "--quant-level", 4, *size)
    assert "10 attentions stay float: 1024 tokens is past --mha-max-seq-len 512" in result.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--height 100", "--height 100 is not a multiple of 8. Use 96 or 104."),
        ("--width 0", "--width must be a whole number from 8"),
        ("--width 4096 --height 4096", "past the limit"),
        ("--vae-tile 64", "--vae-tile must be a whole number from 256"),
        ("--vae-tile 300", "Use 296 or 304"),
        ("--steps 0", "--steps must be"),
        ("--seed -1", "--seed must be"),
        ("--batch-size 99", "from 1 to 16"),
        ("--guidance-scale nan", "--guidance-scale must be"),
        ("--scheduler Heun", "Choose from Euler"),
        ("--scheduler LCM --steps 60", "LCMScheduler cannot run 60 steps"),
        ("--int8 --fp8", "Choose one of --int8 and --fp8"),
        ("--quant-level 3", "add --int8 or --fp8"),
        ("--int8 --quant-level 3.5", "not one of the numbers 1, 2, 2.5, 3, 4"),
        ("--int8 --calibration-prompts absent", "Cannot read prompts from absent"),
        ("--int8 --recipe absent", "Cannot read the recipe from absent"),
        ("--int8 --float-precision fp8", "not one of fp32, fp16, bf16"),
        ("--vae-precision fp8", "not one of fp32, fp16, bf16, int8"),
        ("--int8 --statistics absent", "no statistics file absent"),
        ("--output-dir /dev/null/x", "--output-dir"),
        ("--report /dev/null/x", "--report"),
    ],
)
def test_bad_input_is_one_message_before_any_work(cli, words, message):
    result = cli("txt2img", "--cache-dir", "c", *words.split())
    assert result.exit_code != 0
    assert message in result.output
    assert all("tokenizer" in made.parent.name for made in Path().glob("c/*/*/manifest.json"))


def test_doctor_names_the_fix(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    result = cli("doctor")
    assert result.exit_code == 0
    assert "pip install tensorrt" in result.output
    assert "INT8, FP8 (emulated)" in result.output


@pytest.mark.parametrize("words", [("txt2img", "--report"), ("calibrate", "--output")], ids=str)
def test_an_unrelated_file_is_not_overwritten(cli, tmp_path, monkeypatch, words):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("mine.json").write_text("{}")
    result = cli(words[0], "--model", "demo", f"{words[1]}=~/mine.json")
    assert "would overwrite" in result.output
    assert Path("mine.json").read_text() == "{}"
