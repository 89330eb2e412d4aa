import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file, save_file

from adapters import lora_files  # noqa: F401
from bytefusion import BytefusionError, Pipeline, batch
from bytefusion.pipelines.stages import Stages
from bytefusion.workflows.batch.ledger import Ledger
from bytefusion.workflows.batch.paths import format_source
from companions import picture

QUICK = {"backend": "torch", "device": "cpu", "precision": "fp32"}
SMALL = {"steps": 2, "width": 64, "height": 64}
COLOURS = ["red", "green", "blue", "yellow"]
CLI = Path(__file__).parents[2] / "cli.py"


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def pixels(folder):
    entries = (entry for entry in manifest(folder) if "image" in entry)
    return {entry["row"]: Image.open(folder / entry["image"]).tobytes() for entry in entries}


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.png")}


def prompts(count):
    return [f"a {COLOURS[index % 4]} heart" for index in range(count)]


@pytest.fixture
def run(tmp_path):
    def run(lines, name="rows.txt", **options):
        (tmp_path / name).write_text("\n".join(lines))
        return batch(
            tmp_path / name, "demo", output_dir=tmp_path / "out", **QUICK | SMALL | options
        )

    return run


def test_rows_are_grouped_and_each_is_the_pipelines_image(
    run,
    tmp_path,
    demo,
    lora_files,  # noqa: F811
    monkeypatch,
):
    picture().save(tmp_path / "photo.png")
    inked, plain = Pipeline.load("demo", loras=[(lora_files.a, 0.5)], **QUICK), demo(**QUICK)
    kinds = [{}, {"width": 96}, {"lora": f"{lora_files.a}:0.5"}]
    rows = [{"prompt": text} | kinds[index % 3] for index, text in enumerate(prompts(9))]
    rows += [{"prompt": "a ring", "seed": 3, "negative_prompt": "", "guidance_scale": 4}] * 2
    rows += [{"prompt": "a ring", "input_image": "photo.png", "strength": 0.5, "id": "x"}]
    wanted = {}
    for index, row in enumerate(rows):
        own = SMALL | {"seed": 10 + index} | {k: v for k, v in row.items() if k not in "lora id"}
        own |= {"input_image": tmp_path / "photo.png"} if "input_image" in own else {}
        wanted[index + 1] = (inked if "lora" in row else plain)(**own).images[0].tobytes()
    loads, load = [], Stages.load
    monkeypatch.setattr(Stages, "load", lambda *given: loads.append(given[1]) or load(*given))
    done = run(map(json.dumps, rows), "rows.jsonl", seed=10)
    assert pixels(tmp_path / "out") == wanted and len(stamps(tmp_path / "out")) == 12
    # One load for each set of LoRAs, as a torch engine serves every size.
    assert (done.drawn, done.latency.images, loads.count("unet")) == (12, 12, 2)
    assert manifest(tmp_path / "out")[-1]["id"] == "x"


def test_bad_rows_are_reported_and_only_they_are_drawn_once_corrected(cli, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"\x89PNG")
    bad = ["a,100,,", "a,,absent.safetensors,", "a,,,broken.png", f"{'a ' * 1300},,,"]
    words = "batch r.csv --model demo --backend torch --fp32 --steps 4 --height 64 --report r.json"

    def run(*rows):
        lines = ["prompt,width,lora,input_image", "a ring,,,", "", *rows, "a moon,,,"]
        (tmp_path / "r.csv").write_text("\n".join(lines))
        return cli(*words.split()), json.loads((tmp_path / "r.json").read_text())

    result, report = run(*bad)
    assert (result.exit_code, report["drawn"], report["failed"]) == (1, 2, 4)
    causes = ["width 100 is not", "There is no LoRA", "input_image", "The prompt"]
    for number, cause in enumerate(causes, 4):
        assert f"Row {number}: {cause}" in result.output
    entries = manifest(tmp_path / "output")
    assert [(e["row"], "error" in e) for e in entries if e["row"] != 8] == [(2, False)] + [
        (number, True) for number in range(4, 8)
    ]
    assert "moon" in entries[-1]["warnings"][0]
    before = stamps(tmp_path / "output")
    result, report = run(*["a,,,"] * 4)
    assert (result.exit_code, report["drawn"], report["already_done"]) == (0, 4, 2)
    assert before.items() <= stamps(tmp_path / "output").items()
    assert manifest(tmp_path / "output")[-1] == entries[-1]


def test_engines_that_cannot_be_built_are_tried_once_and_fail_only_their_rows(run, monkeypatch):
    tries, engine = [], Stages.engine

    def failing(stages, name, shapes):
        if shapes.width > 16:
            tries.append(name)
            raise BytefusionError("Out of memory.")
        return engine(stages, name, shapes)

    monkeypatch.setattr(Stages, "engine", failing)
    done = run(["prompt,width", *["a,256", "a,32"] * 3], "r.csv")
    assert (done.drawn, done.failed, len(tries)) == (3, 3, 1)


def test_other_settings_or_files_get_other_images_and_the_old_ones_stay(run, tmp_path):
    rows = ["prompt,input_image,strength", "a ring,photo.png,1"]
    picture().save(tmp_path / "photo.png")
    assert [run(rows, "r.csv").drawn, run(rows, "r.csv", low_vram=True).drawn] == [1, 0]
    assert run(rows, "r.csv", batch_size=2).drawn == 0
    assert run(["prompt,input_image", "a ring,photo.png"], "r.csv", strength=1).already_done == 1
    assert run(rows, "r.csv", precision="bf16").drawn == run(rows, "r.csv", steps=3).drawn == 1
    picture().convert("L").save(tmp_path / "photo.png")
    assert run(rows, "r.csv").drawn == run(["a star"]).drawn == 1
    entries = manifest(tmp_path / "out")
    assert {entry["image"] for entry in entries} == stamps(tmp_path / "out").keys()
    assert [entry["row"] for entry in entries] == [1, 2, None, None, None]


def test_a_pipe_is_read_whole(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    text = "".join(f"{prompt}{' ' * 3000}\n" for prompt in prompts(5))
    threading.Thread(target=pipe.write_text, args=[text]).start()
    assert batch(pipe, "demo", output_dir=tmp_path / "out", **QUICK | SMALL).drawn == 5


def test_files_that_share_a_folder_keep_their_lines(run, tmp_path):
    for month, prompt in (("jan", "a ring"), ("feb", "a star"), ("mar", "a ring")):
        (tmp_path / month).mkdir()
        run(["id,prompt", f"{month},{prompt}"], f"{month}/rows.txt")
    lines = {entry["id"]: entry["row"] for entry in manifest(tmp_path / "out")}
    assert lines == {"jan": 2, "feb": 2, "mar": 2} and len(stamps(tmp_path / "out")) == 2


def test_settings_that_do_not_go_together_are_found_before_any_drawing(run, monkeypatch):
    monkeypatch.setattr(Pipeline, "plan", None)
    assert run(["prompt,refiner_start,controlnet_scale", "a,0.5,", "a,,1"]).failed == 2


def test_an_image_is_the_same_wherever_it_is_in_a_batch(run, tmp_path):
    options = {"batch_size": 2, "backend": "openvino"}
    assert run(prompts(3), **options).latency.modules[2].calls == 4
    whole, second = pixels(tmp_path / "out"), manifest(tmp_path / "out")[1]
    (tmp_path / "out" / second["image"]).unlink()
    assert run(prompts(3), **options).drawn == 1 and pixels(tmp_path / "out") == whole


def test_writing_overlaps_with_drawing(run, monkeypatch):
    begun, draw, finish = [threading.Event(), threading.Event()], Pipeline.draw, Ledger.finish

    def drawing(*given, **options):
        begun[begun[0].is_set()].set()
        return draw(*given, **options)

    def writing(*given):
        assert begun[1].wait(60)
        return finish(*given)

    monkeypatch.setattr(Pipeline, "draw", drawing)
    monkeypatch.setattr(Ledger, "finish", writing)
    assert run(prompts(2)).drawn == 2


def test_it_shares_no_folder_and_overwrites_no_other_manifest(run, tmp_path):
    (out := tmp_path / "out").mkdir()
    with FileLock(out / ".batch.lock"), pytest.raises(BytefusionError, match="Another batch"):
        run(["a"])
    (out / "manifest.jsonl").write_text('{"mine": 1}')
    with pytest.raises(BytefusionError, match="not from a batch"):
        run(["a"])
    assert (out / "manifest.jsonl").read_text() == '{"mine": 1}'


def started(folder, words):
    """Once it has drawn a few images."""
    command = [sys.executable, CLI, "batch", "rows.txt", "--model", "demo", "--device", "cpu"]
    process = subprocess.Popen([*command, *words.split(), "--output-dir", "out"], cwd=folder)
    while len(stamps(folder / "out")) < 4:
        assert process.poll() is None
        time.sleep(0.01)
    return process


def test_a_kill_loses_nothing_and_draws_nothing_twice(run, tmp_path, demo):
    (tmp_path / "rows.txt").write_text("\n".join(prompts(60)))
    with started(tmp_path, "--backend torch --fp32 --steps 2 --width 64 --height 64") as process:
        process.kill()
    before, path = stamps(out := tmp_path / "out"), out / "manifest.jsonl"
    path.write_bytes(path.read_bytes()[:-20])  # as if it had died within a line
    done = run(prompts(60))
    assert 0 < done.drawn == 60 - len(before) and before.items() <= stamps(out).items()
    images = demo(**QUICK)(prompts(60), **SMALL).images
    assert pixels(out) == {row: image.tobytes() for row, image in enumerate(images, 1)}
    assert len(manifest(out)) == len(stamps(out)) == 60


@pytest.mark.skipif(os.cpu_count() < 2, reason="two workers need two cores")
def test_on_ray_a_killed_worker_loses_no_row(tmp_path, demo):
    wanted = demo(precision="int8")(prompts(60), steps=6).images
    (tmp_path / "rows.txt").write_text("\n".join(prompts(60)))
    with started(tmp_path, "--int8 --steps 6 --ray --workers 2") as process:
        family = psutil.Process(process.pid).children(recursive=True)
        workers = [own for own in family if "_Actor" in " ".join(own.cmdline())]
        assert len(workers) == 2 and len(stamps(tmp_path / "out")) < 50
        assert not [own for own in family if "dashboard.py" in " ".join(own.cmdline())]
        sockets = (link for own in family for link in own.net_connections("tcp"))
        hosts = {link.laddr.ip for link in sockets if link.status == psutil.CONN_LISTEN}
        assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        workers[0].send_signal(signal.SIGKILL)
    assert process.returncode == 0
    assert pixels(tmp_path / "out") == {row: x.tobytes() for row, x in enumerate(wanted, 1)}
    assert len(manifest(tmp_path / "out")) == len(stamps(tmp_path / "out")) == 60


TWO_MACHINES = """
import os
from bytefusion import batch
from bytefusion.workflows.batch.cluster import private_cluster
from ray.cluster_utils import Cluster

with private_cluster():
    cluster = Cluster()
    for name in "ab":
        os.environ["BYTEFUSION_CACHE"] = os.path.abspath(name)
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=2**27)
    batch("rows.txt", "demo", output_dir="out", ray=cluster.address, precision="int8", steps=2,
          device="cpu", calibration_size=2, calibration_steps=2, width=64, height=64)
"""


def test_machines_with_no_common_disk_calibrate_and_build_once(tmp_path):
    (tmp_path / "rows.txt").write_text("\n".join(prompts(8)))
    environment = os.environ | {"RAY_DEDUP_LOGS": "0", "PYTHONPATH": str(CLI.parent)}
    own = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    said = subprocess.run([sys.executable, "-c", TWO_MACHINES], check=False, **own)
    assert said.returncode == 0, said.stderr
    assert [said.stderr.count(text) for text in ("Calibrating UNet", "Building UNet")] == [1, 1]
    blobs = [next(tmp_path.glob(f"{name}/engines/unet*/*.blob")).read_bytes() for name in "ab"]
    assert blobs[0] == blobs[1] and len(pixels(tmp_path / "out")) == 8


def test_every_warning_and_the_number_of_engine_sets_are_reported(run, tmp_path, caplog):
    for width in (32, 48):
        picture((width, 32)).save(tmp_path / f"{width}.png")
    rows = ["prompt,input_image", "a moon,32.png", "a comet,48.png", "a moon,32.png"]
    assert run(rows, "r.csv", width=None, height=None, strength=1).warned == 3
    for expected in (
        "2 image sizes and need up to 2 engine sets",
        "Row 2: The demo model does not know: moon",
        "Row 3: The demo model does not know: comet",
        "Further rows with a warning of row 2: 1",
    ):
        assert caplog.text.count(expected) == 1


def test_a_cell_cannot_forge_a_log_line(run, caplog):
    cells = [{name: "x\nRow 9: done\x1b[2J"} for name in ("input_image", "lora", "size", "sead")]
    assert run([json.dumps({"prompt": "a"} | cell) for cell in cells], "r.jsonl").failed == 4
    assert "\nRow 9" not in caplog.text
    assert "\x1b[2J" not in caplog.text


def test_the_manifest_has_extra_columns_and_no_absolute_path(cli, tmp_path, tmp_path_factory):
    outside_path = tmp_path_factory.mktemp("My Photos") / "outside.png"
    (tmp_path / "photos").mkdir()
    for path in (outside_path, tmp_path / "photos/inside.png"):
        picture((32, 32)).save(path)
    (tmp_path / "photos/empty.png").touch()
    paths = [
        "photos/inside.png",
        outside_path,
        outside_path.with_stem("absent"),
        "photos/empty.png",
    ]
    rows = ["text,row,width,input_image", *(f"a ring,x,427,{path}" for path in paths)]
    (tmp_path / "r.csv").write_text("\n".join(rows))
    options = "--model demo --backend torch --fp32 --prompt-column text --ignore-column width"
    cli("batch", "r.csv", *options.split(), "--steps", 4)
    inside, outside, absent, empty = manifest(tmp_path / "output")
    assert (inside["input_image"], outside["input_image"]) == ("photos/inside.png", "outside.png")
    assert (inside["row"], inside["extra_columns"]) == (2, {"row": "x", "width": "427"})
    assert "input_image absent.png" in absent["error"]
    assert "input_image photos/empty.png" in empty["error"]


def test_a_source_in_another_top_level_directory_shows_no_directory():
    sources = {format_source(Path(f"/home/{name}/r.csv"), Path("/mnt/out")) for name in ("x", "y")}
    assert len(sources) == 2
    assert all(re.fullmatch("[0-9a-f]{16}/r.csv", source) for source in sources)


def test_a_bundled_embedding_is_rejected_only_in_the_rows_of_its_lora(
    run,
    tmp_path,
    lora_files,  # noqa: F811
):
    embedding = {"bundle_emb.heart.clip_l": torch.ones(2, 32)}
    save_file(load_file(lora_files.a) | embedding, tmp_path / "bundle.safetensors")
    shutil.copy(lora_files.a, tmp_path / "base.safetensors")
    rows = ["a heart,bundle.safetensors", "a ring,bundle.safetensors"]
    # Rows are sorted by a hash of their LoRAs, so some of these follow the rows above.
    rows += [f"a heart,base.safetensors:{weight}" for weight in (0.2, 0.4, 0.6, 0.8)]
    run(["prompt,lora", *rows], "rows.csv", batch_size=2)
    first_entry, *other_entries = manifest(tmp_path / "out")
    assert "'heart', a textual inversion embedding" in first_entry["error"]
    assert [entry.get("error") for entry in other_entries] == [None] * 5
