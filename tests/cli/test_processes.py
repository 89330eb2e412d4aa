"""What only whole processes can show."""

import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from bytefusion.models.checkpoint import DEMO
from oracle import assert_alike

ROOT = Path(__file__).parents[2]
QUICK = ["--int8", "--steps", "3", "--calibration-size", "32", "--calibration-steps", "2"]
WATCHED_MAIN = """
import os, sys
def refuse(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        open(os.environ["CONNECTIONS"], "a").write(f"{event} {args}\\n")
        raise OSError("no network in this test")
sys.addaudithook(refuse)
from bytefusion.cli import run
run()
"""


def start(folder, *words):
    command = [sys.executable, ROOT / "cli.py", "txt2img", *QUICK, "--device", "cpu", *words]
    return subprocess.Popen([*command, "--cache-dir", "cache"], cwd=folder)


def test_kills_at_every_stage_then_two_runs_at_once(tmp_path, demo):
    for sign in (
        "statistics/*.progress/*.safetensors",
        "onnx/unet*.partial",
        "engines/vae*.partial",
    ):
        run = start(tmp_path)
        while not list(tmp_path.glob(f"cache/{sign}")):
            assert run.poll() is None, f"ended before {sign}"
            time.sleep(0.01)
        run.kill()
        run.wait()
    assert [run.wait() for run in [start(tmp_path), start(tmp_path)]] == [0, 0]
    pipe = demo(precision="int8", calibration_size=32, calibration_steps=2)
    right = pipe("a large yellow star on blue", steps=3).images
    assert_alike([Image.open(path) for path in tmp_path.glob("output/*")], right * 2, 50)
    assert not [*tmp_path.glob("cache/*/*.partial"), *tmp_path.glob("cache/*/*.progress")]


@pytest.mark.parametrize("words", [["txt2img", *QUICK, "--cache-dir", "c"], ["doctor"]], ids=str)
def test_a_first_run_is_offline_needs_no_compiler_and_has_a_clean_log(tmp_path, words):
    # OpenVINO's telemetry keeps quiet where CI is set, so the environment starts empty.
    env = {"HOME": str(tmp_path), "CONNECTIONS": str(tmp_path / "seen"), "PATH": ""}
    command = [sys.executable, "-c", WATCHED_MAIN, *words]
    env |= {"PYTHONPATH": str(ROOT), "CUDA_HOME": str(tmp_path)}  # a toolkit, but maybe no GPU
    run = subprocess.run(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE)
    log = run.stderr.decode()
    assert run.returncode == 0, log
    assert not re.search(r"\r|\x1b|nanobind|No CUDA runtime|Warning", log), log
    assert not (tmp_path / "seen").exists(), (tmp_path / "seen").read_text()
    assert not (tmp_path / "intel").exists()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", ROOT / "cli.py", "txt2img", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "diffusers", "PIL"}


def test_calibration_gives_its_memory_back(tmp_path):
    script = """
import gc, bytefusion
pipe = bytefusion.Pipeline.load("demo", cache_dir="c", calibration_size=1, precision="int8")
pipe.stages.statistics_file()
assert not [x for x in gc.get_objects() if type(x).__name__ == "UNet2DConditionModel"]
"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)


def test_the_torch_back_end_needs_no_other_runtime(tmp_path):
    absent = "import sys; sys.modules.update(openvino=None, onnxruntime=None, tensorrt_rtx=None)"
    script = f"{absent}; import bytefusion.cli; bytefusion.cli.main()"
    command = [sys.executable, "-c", script, "txt2img", "--steps", "1", "--output-dir", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "images/s on torch" in run.stdout


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "bytefusion", source / "bytefusion")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(site)
    for data in ("calibration/prompts.txt", "workflows/prompts.txt", "reports/templates/page.html"):
        assert (site / "bytefusion" / data).exists()
    assert len(list((site / "bytefusion/models/demo").rglob("*"))) == len(list(DEMO.rglob("*")))
    script = "import bytefusion.cli as c; print(c.__file__); c.main()"
    command = [sys.executable, "-c", script, "txt2img", "--int8", "--quant-level", "2.5"]
    env = os.environ | {"PYTHONPATH": str(site)}
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert run.stdout.startswith(str(site))
    assert len(list(tmp_path.glob("output/*.png"))) == 1


def test_the_build_script_makes_a_report_per_combination(tmp_path):
    env = os.environ | {"PYTHON": sys.executable, "PRECISIONS": "fp32 int8:2.5", "SIZES": "144x120"}
    command = [ROOT / "scripts/build_engines.sh", "--model", "demo", "--backend", "onnxruntime"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    reports = sorted(path.name for path in tmp_path.glob("output/builds/*"))
    assert reports == ["fp32-144x120.json", "int8-2.5-144x120.json"]


def test_a_warm_run_imports_nothing_that_only_building_needs(tmp_path, demo):
    demo(precision="int8")("a red star", steps=2)
    words = ["txt2img", "--int8", "--steps", "2", "--device", "cpu"]
    command = [sys.executable, "-X", "importtime", ROOT / "cli.py", *words]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert imported & {"torch", "transformers", "onnx", "modelopt", "accelerate"} == {"torch"}
