"""Runs every command of docs/recipes.md, with files made from the demo model."""

import json
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import single_files
from adapters import lora_files  # noqa: F401
from bytefusion.models.checkpoint import DEMO
from companions import left_half, outline, picture

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
COMMANDS = re.findall(r"^bytefusion (.+)$", PAGE.read_text(), re.MULTILINE)
# What each option must leave in the latency table or in the PNG's settings.
TRACES = {
    "--vae": "VAE: my-vae",
    "--lora": "<lora:",
    "--timestep-spacing": "trailing",
    "--input-image": "VAE-Enc",
    "--controlnet": "'ControlNet'",
    "--controlnet-scale": "'ControlNet 2'",
    "--refiner": "'Refiner'",
    "--guidance-rescale": "CFG rescale: 0.7",
    "--int8": "INT8",
}


@pytest.fixture
def files(tmp_path, companion, lora_files):  # noqa: F811
    links = {
        "sdxl-configs": DEMO,
        "my-vae": DEMO / "vae",
        "canny": companion("controlnet"),
        "depth": companion("controlnet", seed=1, attention=False),
        "sdxl-refiner": companion("refiner"),
        "detail.safetensors": lora_files.b,
        **{f"{name}.safetensors": lora_files.a for name in ("style", "lcm", "lightning")},
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    pictures = {"photo.jpg": picture(), "mask.png": left_half(), "edges.png": outline()}
    for name, image in (pictures | {"depth.png": picture().convert("L")}).items():
        image.save(tmp_path / name)


def test_the_page_shows_every_option():
    assert TRACES.keys() <= set(" ".join(COMMANDS).split())


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:8] + command[-30:])
def test_a_recipe_runs(cli, tmp_path, files, command):
    words = shlex.split(command.replace("xl-1.0", "demo"))
    if "fine-tune.safetensors" in words:
        single_files.write(tmp_path / "fine-tune.safetensors", single_files.checkpoint(DEMO))
    # These find the engines of other tests, or need none.
    quick = (
        "--calibration-size 32 --float-precision fp32" if "int8" in command else "--backend torch"
    )
    result = cli(*words, *quick.split(), "--report", "r.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "r.json").read_text())
    if words[0] == "compare":
        assert report["settings"]["input_image"] == "photo.jpg"
    else:
        said = f"{report['modules']} {Image.open(*report['images']).info['parameters']}"
        assert [o for o in words if o in TRACES and TRACES[o] not in said] == []
