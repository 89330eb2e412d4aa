import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from bytefusion import BytefusionError, bench
from bytefusion.models.opening import open_checkpoint
from bytefusion.reports.speed import Speeds
from bytefusion.workflows.bench.race import Contender, race
from bytefusion.workflows.bench.trial import Work

# It takes no time, and says that a step takes as long as its options do.
SCRIPTED = """
import os, signal
from bytefusion.workflows.bench.trial import Drawing, take_turn

def load(work):
    open(work.model, "a").write(f"{work.options['name']} {work.timed}\\n")
    if work.options["ms"] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    held, step = b"x" * work.options["bytes"], float(work.options["ms"])
    return lambda steps: Drawing({"UNet": steps * step + 0 * len(held), "VAE-Dec": 10}, steps)

take_turn(load)
"""


def scripted(log, name, ms, size=0, **rest):
    image = {"steps": np.int64(4), "num_warmup_runs": 0, "batch_count": 1}
    work = Work(str(log), "", image, {"name": name, "ms": ms, "bytes": size})
    return Contender(name, [sys.executable, "-c", SCRIPTED], work, **rest)


def test_contenders_take_turns_and_one_that_fails_costs_no_other_its_result(tmp_path):
    log = tmp_path / "log"
    field = [
        scripted(log, "<a>&", 400, size=200_000_000),
        scripted(log, "b", "killed"),
        scripted(log, "c", "soon"),
        scripted(log, "d", 100, builds=True, cold=True),
    ]
    image = open_checkpoint("demo").image_settings()
    speeds = Speeds("m", image, "Euler", "here", 2, race(field, 2))
    turns = ["d False", "<a>& True", "b True", "c True", "d True", "<a>& True", "d True"]
    assert log.read_text().splitlines() == turns
    found = speeds.as_json()
    slow, quick = found["configurations"]
    assert (slow["pipeline"]["median_ms"], quick["speed"]) == (1610, 1610 / 410)
    assert len(quick["pipeline"]["samples_ms"]) == 2 * 5
    assert quick["peak_bytes"] < 100e6 < 200e6 < slow["peak_bytes"]
    assert (slow["cold_start_s"], type(quick["cold_start_s"])) == (None, float)
    assert "memory" in found["failures"]["b"]
    assert "ValueError" in found["failures"]["c"]
    assert "<a>&" in list(ElementTree.fromstring(speeds.svg()).itertext())


def test_the_command_times_us_beside_diffusers(cli, shared_cache):
    words = ("--config", "fp32@onnxruntime+fast", "--steps", 10, "--rounds", 1, "--device", "cpu")
    result = cli("bench", *words, "--report", "r.json")
    assert result.exit_code == 0, result.output
    report = json.loads(Path("r.json").read_text())
    stock, ours = report["configurations"]
    assert stock["name"].startswith("diffusers")
    assert (stock["unet_calls"], stock["speed"], stock["cold_start_s"]) == (10, 1, None)
    assert (ours["name"], ours["unet_calls"]) == ("FP32, onnxruntime, fast", 6)
    assert min(ours["cold_start_s"], ours["warm_start_s"]) > 0
    for row in (stock, ours):
        assert row["name"] in result.output
        assert tuple(module["name"] for module in row["modules"]) == (
            "CLIP",
            "CLIP 2",
            "UNet",
            "VAE-Dec",
            "Other",
        )
        assert all(min(module["samples_ms"]) > 0 for module in row["modules"])
    assert ours["name"] in Path(report["plot"]).read_text()
    assert not list(shared_cache.glob("*/*temporary*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": ["int8@nothing"]}, "Unknown back end 'nothing'"),
        ({"configs": ["bf16@onnxruntime"]}, "does not run BF16"),
        ({"configs": ["int8:7+fast"]}, "There is no int8:7"),
        ({"configs": ["int8+fast@openvino"]}, "goes last"),
        ({"statistics": "absent"}, "no statistics file"),
        ({"configs": []}, "at least one"),
        ({"rounds": 0}, "--rounds must be"),
        ({"stock": "quick"}, "not 'quick'"),
        ({"prompt": "red " * 80}, "the limit is 75"),
        ({"height": 100}, "multiple of 8"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_any_process_starts(monkeypatch, options, message):
    monkeypatch.delattr("subprocess.run")
    with pytest.raises(BytefusionError, match=message):
        bench("demo", device="cpu", **options)


@pytest.mark.parametrize(
    ("configs", "calls"), [(["int8", "int8+fast"], [None, 4]), (["fp32", "int8"], [4, 4])]
)
def test_fast_calls_is_for_the_marked_configurations_or_else_for_all(monkeypatch, configs, calls):
    monkeypatch.setattr("bytefusion.workflows.bench.field.race", lambda field, rounds: field)
    field = bench("demo", configs, stock="none", device="cpu", fast_calls=4).entries
    assert [contender.work.options["fast_calls"] for contender in field] == calls
