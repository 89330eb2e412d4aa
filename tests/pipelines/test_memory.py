"""--low-vram, and decoding in tiles."""

import itertools
import time
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bytefusion import BytefusionError, Pipeline
from bytefusion.engines.pytorch import PyTorch
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.components import Shapes, components_of
from bytefusion.models.modules import TorchModule
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines import checks, references, tiles
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import PROMPT, assert_alike

TORCH = {"backend": "torch", "device": "cpu", "precision": "fp32"}


@pytest.fixture
def loads(monkeypatch):
    """For each load, the component and those that were still in memory."""
    seen, alive, load = [], weakref.WeakKeyDictionary(), PyTorch.load

    def watched(self, job, folder):
        seen.append((job.component.name, list(alive.values())))
        engine = load(self, job, folder)
        alive[engine] = job.component.name
        return engine

    monkeypatch.setattr(PyTorch, "load", watched)
    return seen


def test_low_vram_holds_one_engine_checks_it_once_and_draws_the_same(demo, loads, monkeypatch):
    options = {"steps": 2, "batch_size": 2, "batch_count": 2}
    checked, check = [], checks.check
    monkeypatch.setattr(checks, "check", lambda *a: checked.append(a[1].name) or check(*a))
    result = Pipeline.load("demo", low_vram=True, **TORCH)(PROMPT, **options)
    names = ["text_encoder", "text_encoder_2", "unet", "vae_decoder"]
    assert loads == [(name, []) for name in names + names[2:]]
    assert checked == names
    assert [module.calls for module in result.latency.modules] == [1, 1, 4, 4, 2]
    assert result.images == demo(**TORCH)(PROMPT, **options).images


def test_loading_and_first_calls_stay_out_of_the_rows(monkeypatch):
    hours, clock, load = [], time.perf_counter, PyTorch.load

    def slow_to_start(self, job, folder):
        engine, calls = load(self, job, folder), itertools.count()
        hours.append(1)
        return lambda inputs: hours.append(next(calls) == 0) or engine(inputs)

    monkeypatch.setattr(PyTorch, "load", slow_to_start)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * sum(hours))
    latency = Pipeline.load("demo", low_vram=True, **TORCH)(PROMPT, steps=1, batch_count=2).latency
    assert all(0 < module.ms < 1e6 for module in latency.modules)
    assert [round(latency.setup_ms[stage] / 3.6e6) for stage in ("load", "first call")] == [6, 6]


def test_low_vram_refuses_a_wrong_engine_every_time(monkeypatch, tmp_path):
    pipe = Pipeline.load("demo", low_vram=True, engine_dir=tmp_path, **TORCH)
    with monkeypatch.context() as broken:
        broken.setattr("bytefusion.engines.reference.find_fault", lambda *_: "an injected fault")
        for _ in range(2):
            with pytest.raises(BytefusionError, match="CLIP in FP32 differs"):
                pipe(PROMPT, steps=1)
    assert pipe(PROMPT, steps=1).images


def test_a_reference_that_does_not_fit_on_the_gpu_comes_from_the_cpu(demo, monkeypatch):
    def small_gpu(component, dtype, device, streamed):
        if device.type == "cuda":
            raise torch.OutOfMemoryError
        return TorchModule(component, dtype, device, streamed)

    stages = demo(**TORCH).stages
    reference = references.reference_of(stages, "text_encoder", Shapes())
    monkeypatch.setattr(references, "TorchModule", small_gpu)
    component = stages.components["text_encoder"]
    outputs = references.run_in_fp32(component, reference, Shapes(), torch.device("cuda"))
    torch.testing.assert_close(outputs["hidden_states"], reference["hidden_states"])


HALVES = components_of(open_checkpoint("demo"))


@given(st.integers(1, 110), st.integers(1, 110), st.integers(32, 50))
def test_tiles_of_one_shape_put_every_pixel_in_its_place(height, width, side):
    def enlarged(inputs):
        assert inputs["latents"].shape[2:] == (tile.height, tile.width)
        return {"image": torch.nn.functional.interpolate(inputs["latents"][:, :3], scale_factor=8)}

    def shrunk(inputs):
        small = inputs["image"][:, [0, 1, 2, 0], ::8, ::8]
        return {"mean": small, "log_variance": -small}

    tile = tiles.tile_of(Shapes(1, height, width), side)
    assert tile.height * tile.width <= side**2
    latents = torch.randn(1, 3, height, width, generator=torch.Generator().manual_seed(0))
    latents = latents[:, [0, 1, 2, 0]]
    image = tiles.tiled(HALVES["vae_decoder"], enlarged, tile)({"latents": latents})
    torch.testing.assert_close(image["image"][..., 3::8, 5::8], latents[:, :3])
    back = tiles.tiled(HALVES["vae_encoder"], shrunk, tile)(image)
    torch.testing.assert_close(back, {"mean": latents, "log_variance": -latents})


def test_tiles_that_disagree_leave_no_seam():
    shades = itertools.count()

    def flat(_inputs):
        return {"image": torch.full((1, 3, 256, 256), float(next(shades)))}

    decode = tiles.tiled(HALVES["vae_decoder"], flat, Shapes(1, 32, 32))
    image = decode({"latents": torch.zeros(1, 4, 32, 56)})["image"]
    assert (image[..., 0].max(), image[..., -1].min()) == (0, 2)
    assert image.diff(dim=-1).abs().max() < 0.1


def test_a_small_memory_brings_tiles_and_says_so(monkeypatch, caplog):
    options = {"steps": 1, "guidance_scale": 0, "height": 264, "width": 320}
    monkeypatch.setattr(tiles, "device_memory", lambda device: 63e6)
    whole = Pipeline.load("demo", vae_tile=0, **TORCH)(PROMPT, **options)
    assert "tiles" not in caplog.text
    tiled = Pipeline.load("demo", **TORCH)(PROMPT, **options)
    assert "320x264 is too large to decode whole" in caplog.text
    assert [result.latency.modules[3].calls for result in (whole, tiled)] == [1, 2]
    assert ["VAE tile: 264" in r.images[0].info["parameters"] for r in (whole, tiled)] == [0, 1]
    assert_alike(tiled.images, whole.images, 30)


@pytest.mark.parametrize(
    ("gigabytes", "vae_precision", "side", "tiled"),
    [
        (6, "fp16", 1024, False),
        (6, "int8", 1024, False),
        (6, "fp32", 1024, True),
        (12, "fp16", 2048, True),
        (24, "int8", 2048, False),
    ],
)
def test_when_sdxls_decoder_is_tiled(monkeypatch, gigabytes, vae_precision, side, tiled):
    settings = BuildSettings(backend="tensorrt", precision="fp16", vae_precision=vae_precision)
    stages = Stages(DEMO, settings, building=False)
    stages.backend.device = torch.device("cuda:0")
    stages.checkpoint.configs["vae"]["block_out_channels"] = [128, 256, 512, 512]
    monkeypatch.setattr(tiles, "device_memory", lambda device: gigabytes * 1e9)
    assert stages.tiled(stages.checkpoint.image_settings(height=side, width=side)) == tiled
