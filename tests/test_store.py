import errno
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bytefusion import BytefusionError
from bytefusion.cli.output import write_report
from bytefusion.store import Store, write_atomically


def make(folder):
    (folder / "data").write_bytes(b"weights")
    return {"kernels": 7}


@given(st.sampled_from(["data", "manifest.json"]), st.integers(0, 10**4), st.binary(max_size=4))
def test_no_damage_is_ever_served(tmp_path_factory, name, at, junk):
    store = Store(tmp_path_factory.mktemp("store"))
    file = store.obtain("onnx", "a", {"x": 1}, make).folder / name
    content = file.read_bytes()
    at %= len(content)
    file.write_bytes(content[:at] + junk + content[at + 1 :])
    again = store.obtain("onnx", "a", {"x": 1}, make)
    assert (again.path.read_bytes(), again.details) == (b"weights", {"kernels": 7})


def test_runs_that_share_a_cache_make_an_artifact_once(tmp_path):
    made = []

    def slowly(folder):
        made.append(folder)
        time.sleep(0.2)
        return make(folder)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: Store(tmp_path).obtain("onnx", "a", {}, slowly), range(4)))
    assert len(made) == 1
    assert {artifact.path.read_bytes() for artifact in found} == {b"weights"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_a_clear_error_and_leaves_nothing(tmp_path):
    def fill(folder):
        make(folder)
        Path("/dev/full").write_bytes(b"more")

    with pytest.raises(BytefusionError, match=r"the disk is full.*--engine-dir"):
        Store(tmp_path, engine_dir=tmp_path / "e").obtain("engines", "a", {}, fill)
    assert not list(tmp_path.glob("e/a-*"))


def test_a_large_file_is_hashed_once(tmp_path, monkeypatch):
    (tmp_path / "big").write_bytes(bytes(5 << 20))
    digest = Store(tmp_path).digest(tmp_path / "big")
    monkeypatch.delattr("hashlib.file_digest")
    assert Store(tmp_path).digest(tmp_path / "big") == digest


def test_prune_spares_statistics_recent_work_running_work_and_strangers(tmp_path):
    store = Store(tmp_path)
    old, recent = (store.obtain("onnx", name, {}, make).folder for name in ("old", "recent"))
    statistics = store.obtain("statistics", "unet", {}, make).folder
    stranger, leftover = tmp_path / "onnx/mine", tmp_path / "onnx/killed-0123456789abcdef.partial"
    stranger.mkdir()
    leftover.mkdir()
    for folder in (old, statistics, stranger):
        os.utime(folder, (0, 0))
    removed = []

    def prune_meanwhile(folder):
        removed.extend(entry.folder for entry in Store(tmp_path).prune(30))
        return make(folder)

    running = store.obtain("onnx", "running", {}, prune_meanwhile).folder
    assert set(removed) == {old, leftover}
    assert {entry.folder for entry in store.prune(0, statistics=True)} == {
        recent,
        running,
        statistics,
    }
    assert stranger.exists()


def test_prune_names_a_read_only_cache(tmp_path, monkeypatch):
    def fail_to_remove(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    Store(tmp_path).obtain("onnx", "a", {}, make)
    monkeypatch.setattr("shutil.rmtree", fail_to_remove)
    with pytest.raises(BytefusionError, match=r"Cannot prune the cache .* needs write access"):
        Store(tmp_path).prune(0)


def test_a_full_disk_keeps_the_earlier_report(tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "report.json"
    write_report(path, {"run": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(BytefusionError, match="--report"):
            write_report(path, {"run": "2" * 1000})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert json.loads(path.read_text())["run"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_an_atomic_write_keeps_links_permissions_and_pipes(tmp_path):
    target, link, pipe = (tmp_path / name for name in ("target", "link", "pipe"))
    target.touch(0o600)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"streamed")
        assert reader.read() == b"streamed"
