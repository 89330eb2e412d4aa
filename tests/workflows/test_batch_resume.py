"""Which changes make a batch generate its rows again.

Release 0.1.0 wrote the output directories in data/batch-0.1.0, with the commands in
LEGACY_COMMANDS. They must resume in every later release, so they are never regenerated.
"""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from bytefusion import batch
from bytefusion.reports.latency import Latency, ModuleTime
from bytefusion.settings import BuildSettings
from bytefusion.workflows.batch.identity import get_explicit_settings
from bytefusion.workflows.batch.worker import Outcome, Worker

LEGACY_DIRECTORY = Path(__file__).parent / "data/batch-0.1.0"
LEGACY_OPTIONS = "--model demo --steps 2 --width 32 --height 32"
LEGACY_COMMANDS = {
    "explicit": "rows.csv --backend torch --fp32 --vae-tile 0",
    "default": "comments.txt",
    "int8": "comments.txt --backend torch --int8 --quant-level 2.5 --calibration-size 1 "
    "--calibration-steps 2",
}
SMALL = {"device": "cpu", "steps": 2, "width": 32, "height": 32}


def read_manifest(output_directory):
    lines = (output_directory / "manifest.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_images(output_directory):
    return {path.name: path.read_bytes() for path in output_directory.glob("*.png")}


@pytest.fixture(autouse=True)
def fake_worker(monkeypatch):
    """Only the choice of rows is under test, so no engine is built."""

    def generate_images(_worker, task):
        names = [image.name for image in task.images]
        latency = Latency("fake", "cpu", len(names), (ModuleTime("UNet", "FP32", 1, 1.0),), {})
        return Outcome(names, [Image.new("RGB", (8, 8))] * len(names), latency=latency, seconds=1)

    monkeypatch.setattr(Worker, "__call__", generate_images)


@pytest.fixture
def count_generated(tmp_path):
    (tmp_path / "rows.txt").write_text("a ring\n")

    def count_generated(model="demo", prompts="rows.txt", output="out", **options):
        result = batch(tmp_path / prompts, model, output_dir=tmp_path / output, **SMALL | options)
        assert result.failed == 0
        return result.drawn

    return count_generated


@pytest.fixture
def legacy_directory(tmp_path):
    return shutil.copytree(LEGACY_DIRECTORY, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("name", "row_count"), [("explicit", 5), ("default", 2), ("int8", 2)])
def test_a_directory_of_release_0_1_0_resumes(cli, legacy_directory, name, row_count):
    output_directory = legacy_directory / name
    images = read_images(output_directory)
    seeds = {entry["image"]: entry["seed"] for entry in read_manifest(output_directory)}
    for _ in range(2):
        arguments = f"{LEGACY_COMMANDS[name]} {LEGACY_OPTIONS} --output-dir {name}".split()
        assert f"0 drawn, {row_count} already done, 0 failed" in cli("batch", *arguments).output
        assert read_images(output_directory) == images
        entries = read_manifest(output_directory)
        assert {entry["image"]: entry["seed"] for entry in entries} == seeds
        assert all("ms" in entry for entry in entries)


def test_a_legacy_directory_resumes_without_its_manifest(count_generated, legacy_directory):
    (legacy_directory / "explicit/manifest.jsonl").unlink()
    next(legacy_directory.glob("explicit/a-green-star*")).unlink()
    options = {"backend": "torch", "precision": "fp32", "vae_tile": 0}
    assert count_generated(prompts="rows.csv", output="explicit", **options) == 1


def test_a_legacy_manifest_loses_its_absolute_paths(count_generated, legacy_directory):
    count_generated(output="explicit")
    entries = read_manifest(legacy_directory / "explicit")
    assert (entries[-2]["input_image"], entries[-1]["lora"]) == (
        "photo.png",
        ["ink.safetensors:0.5"],
    )


def test_a_legacy_directory_follows_defaults_and_model_changes(
    count_generated, legacy_directory, model, edit_json, demo
):
    options = {"model": model, "prompts": "comments.txt", "output": "default"}
    backend = demo().stages.backend_name
    assert count_generated(**options, backend=backend, scheduler="euler", vae_tile=0) == 0
    assert count_generated(**options) == 0
    edit_json(model / "model_index.json", force_zeros_for_empty_prompt=False)
    assert count_generated(**options) == 2
    edit_json(model / "model_index.json", force_zeros_for_empty_prompt=True)
    assert count_generated(**options) == 0


def test_explicit_defaults_generate_nothing(count_generated, demo, tmp_path):
    stages = demo().stages
    float_precision = str(stages.floats("unet"))
    assert count_generated(scheduler="Euler") == 1
    for options in [
        {},
        {"backend": stages.backend_name},
        {"precision": float_precision},
        {"float_precision": float_precision},
        {"vae_precision": float_precision},
        {"scheduler": "euler"},
        {"timestep_spacing": "leading"},
        {"vae_tile": 0},
        {"vae_tile": 512},
        {"calibration_size": 3, "calibration_steps": 2, "calibrate_loras": True},
        {"prompt_2": "a ring", "guidance_rescale": 0},
    ]:
        assert count_generated(**options) == 0, options
    assert len(read_manifest(tmp_path / "out")) == len(read_images(tmp_path / "out")) == 1


def test_settings_of_the_builder_are_not_hashed():
    settings = BuildSettings(optimization_level=5, low_vram=True, vae_tile=256)
    assert get_explicit_settings(settings) == {"vae_tile": 256}


def test_explicit_quantization_defaults_generate_nothing(count_generated, demo):
    effort = demo(precision="int8").stages.effort
    assert count_generated(precision="int8") == 1
    defaults = {"calibration_size": len(effort.prompts), "calibration_steps": effort.steps}
    assert count_generated(precision="INT8", quant_level=2.5, mha_max_seq_len=9, **defaults) == 0
    assert count_generated(precision="int8", quant_level=3) == 1
    assert count_generated(precision="int8", calibration_size=3) == 1


def test_each_effective_change_generates_again(count_generated):
    large = {"width": 512, "height": 512}
    for options in [
        {},
        {"backend": "torch", "precision": "fp32"},
        {"backend": "torch", "precision": "bf16"},
        {"backend": "torch", "precision": "fp32", "vae_precision": "bf16"},
        {"scheduler": "DDIM"},
        {"timestep_spacing": "trailing"},
        {"negative_prompt": ""},
        large,
        large | {"vae_tile": 256},
        {"steps": 20, "fast": True},
        {"steps": 20, "fast": True, "calibration_prompts": ["a star"]},
        {"steps": 20, "fast_calls": 9},
    ]:
        assert count_generated(**options) == 1, options
    assert count_generated(steps=20, fast_calls=8) == 0


def test_a_change_of_the_model_index_generates_again(count_generated, model, edit_json):
    assert count_generated(model) == 1
    edit_json(model / "model_index.json", force_zeros_for_empty_prompt=False)
    assert count_generated(model) == 1
    edit_json(model / "model_index.json", _diffusers_version="9.9")
    assert count_generated(model) == 0


def test_an_incomplete_image_is_generated_again(count_generated, tmp_path):
    count_generated()
    (path,) = (tmp_path / "out").glob("*.png")
    content = path.read_bytes()
    for length in (0, len(content) // 2):
        path.write_bytes(content[:length])
        assert count_generated() == 1
        assert path.read_bytes() == content
    path.write_bytes(content + b"an editor's data")
    assert count_generated() == 0


def test_comments_do_not_shift_seeds(count_generated, tmp_path):
    (tmp_path / "rows.txt").write_text("# shapes\na ring\n# a heart\na star\n")
    assert count_generated() == 2
    assert [entry["seed"] for entry in read_manifest(tmp_path / "out")] == [0, 1]
    (tmp_path / "rows.txt").write_text("a ring\na star\n")
    assert count_generated() == 0
