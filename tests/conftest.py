import gc
import json
import shutil
from functools import cache

import pytest
import torch
from click.testing import CliRunner
from filelock import FileLock
from huggingface_hub import constants as hub_constants
from hypothesis import settings

import companions
from benchmarks.vae import with_real_vae
from bytefusion import Pipeline
from bytefusion.cli import main
from bytefusion.models.checkpoint import DEMO
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


def pytest_runtest_logfinish():
    # What has outlived a test is mostly modules. Searching them again would double the run's time.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report objects that are still frozen at exit as leaks


def pytest_configure():
    # httpcore2 passes this timeout to epoll, which raises OverflowError above 24 days.
    timeout_seconds = min(hub_constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    hub_constants.HF_HUB_ETAG_TIMEOUT = timeout_seconds


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory, worker_id):
    """The default cache of every test. One that damages or counts artifacts brings its own."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BYTEFUSION_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def demo():
    """Loads the demo model, once for each set of options."""
    return cache(lambda **options: Pipeline.load("demo", **{"device": "cpu"} | options))


@pytest.fixture(scope="session")
def statistics_file():
    return Stages("demo", BuildSettings(device="cpu")).statistics_file()


@pytest.fixture
def model(tmp_path):
    """A copy of the demo model that a test may change."""
    return shutil.copytree(DEMO, tmp_path / "model")


@pytest.fixture
def real_vae(model):
    """The demo model with SDXL's VAE."""
    try:
        return with_real_vae(model)
    except OSError as error:
        pytest.skip(f"cannot download the VAE: {error}")


@pytest.fixture
def edit_json():
    return lambda path, **keys: path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="session")
def companion(shared_cache):
    """The folder of `controlnet`, `refiner` or `inpainter`, made once for each set of options."""

    def made(kind, **options):
        folder = shared_cache.with_name("-".join([kind, *map(str, options.values())]))
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                getattr(companions, f"write_{kind}")(folder, **options)
        return folder

    return made
