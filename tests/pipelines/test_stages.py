"""What is made again, and what is not."""

import os
from dataclasses import replace

import pytest
import torch

from bytefusion import BytefusionError, Pipeline
from bytefusion.calibration.observe import Observer
from bytefusion.calibration.statistics import Statistics
from bytefusion.models.components import Shapes
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import PROMPT, assert_alike, psnr, scale_weights, stock_images
from synthetic import narrowed


def test_only_what_a_change_affects_is_made_again(tmp_path, monkeypatch):
    def made(size=16, **options):
        settings = BuildSettings(
            backend="onnxruntime",
            cache_dir=tmp_path,
            calibration_size=1,
            calibration_steps=1,
            **options,
        )
        stages = Stages("demo", settings)
        stages.engine("unet", Shapes(2, size, size))
        return set(stages.clock.take())

    assert made(precision="int8") == {"calibrate", "export", "build"}
    assert made(precision="int8") == set()
    assert made(precision="int8", size=24) == {"build"}
    assert made(precision="int8", quant_level=3) == {"export", "build"}
    assert made(precision="fp8") == {"export", "build"}
    monkeypatch.setattr("bytefusion.engines.onnxruntime.OnnxRuntime.identity", lambda _: {"v": 2})
    assert made(precision="int8") == {"build"}


def test_changed_weights_are_noticed_even_with_the_old_date(model):
    def draw():
        return Pipeline.load(model, backend="openvino", precision="fp32")(PROMPT, steps=2).images

    scale_weights(model, "unet", {})
    before = draw()
    (path,) = (model / "unet").glob("*.safetensors")
    old = path.stat()
    scale_weights(model, "unet", {"conv_out.weight": 0.5})
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert path.stat().st_size == old.st_size
    after = draw()
    assert psnr(*before, *after) < 40
    assert_alike(after, stock_images(folder=model, steps=2), 50)


def test_damaged_artifacts_are_made_again(tmp_path):
    def draw():
        options = {"calibration_size": 2, "calibration_steps": 3, "cache_dir": tmp_path}
        pipe = Pipeline.load("demo", backend="openvino", precision="int8", **options)
        return pipe(PROMPT, steps=2).images[0].tobytes()

    right = draw()
    files = [f for f in tmp_path.glob("*/*/*") if f.suffix in (".blob", ".data", ".safetensors")]
    assert {file.parts[-3] for file in files} == {"statistics", "onnx", "references", "engines"}
    for index, file in enumerate(files):
        content = file.read_bytes()
        half = len(content) // 2
        file.unlink()  # the first pipeline may still have it mapped
        file.write_bytes(content[:half] + bytes(len(content) - half if index % 2 else 0))
    assert draw() == right


def test_an_interrupted_calibration_resumes(tmp_path, monkeypatch):
    def calibrated(cache):
        settings = BuildSettings(
            cache_dir=tmp_path / cache, calibration_size=17, calibration_steps=1
        )
        return Statistics.load(Stages("demo", settings).statistics_file())

    whole, watch, runs = calibrated("whole"), Observer.watch, []

    def interrupted_once(self, work, seeds):
        runs.append(len(seeds))
        if len(runs) == 2:
            raise KeyboardInterrupt
        return watch(self, work, seeds)

    monkeypatch.setattr(Observer, "watch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        calibrated("resumed")
    resumed = calibrated("resumed")
    assert runs == [16, 1, 1]
    assert resumed.runs == 17
    for name, layer in whole.layers.items():
        torch.testing.assert_close(resumed.layers[name].bounds, layer.bounds)
        torch.testing.assert_close(resumed.layers[name].sample.rows, layer.sample.rows)


def test_the_export_log_names_the_precision_of_the_engine(tmp_path, caplog):
    settings = BuildSettings(backend="openvino", precision="bf16", onnx_dir=tmp_path)
    with caplog.at_level("INFO", "bytefusion"):
        Stages("demo", settings).onnx("text_encoder", Shapes())
    assert "Exporting CLIP to ONNX in BF16 (openvino converts the FP32 graph)" in caplog.messages


def test_wrong_scales_fail_the_reference_check(statistics_file, tmp_path):
    seen = Statistics.load(statistics_file)
    narrow = {name: narrowed(layer, 50) for name, layer in seen.layers.items()}
    replace(seen, layers=narrow).save(tmp_path / "wrong")
    pipe = Pipeline.load(
        "demo", backend="onnxruntime", precision="int8", statistics=tmp_path / "wrong"
    )
    with pytest.raises(BytefusionError, match=r"UNet in INT8 differs .* for every sample"):
        pipe(PROMPT)


def test_a_large_model_on_a_cpu_is_checked_until_it_passes(tmp_path, monkeypatch):
    def setup():
        pipe = Pipeline.load("demo", backend="torch", device="cpu", cache_dir=tmp_path)
        return pipe(PROMPT, steps=1).latency.setup_ms

    monkeypatch.setattr("bytefusion.pipelines.checks.is_large", lambda *_: True)
    with monkeypatch.context() as broken:
        broken.setattr("bytefusion.engines.reference.find_fault", lambda *_: "an injected fault")
        for _ in range(2):
            with pytest.raises(BytefusionError, match="differs from PyTorch"):
                setup()
    assert ["first call" in setup() for _ in range(2)] == [True, False]


def test_statistics_of_other_weights_are_refused(statistics_file, model):
    scale_weights(model, "unet", {"conv_in.weight": 2})
    with pytest.raises(BytefusionError, match="calibrated on other UNet files"):
        Pipeline.load(model, precision="int8", statistics=statistics_file)(PROMPT)


def test_weights_that_change_during_an_export_leave_nothing_behind(model, tmp_path, monkeypatch):
    def overwrite(*_):
        scale_weights(model, "unet", {"conv_in.weight": 2})

    monkeypatch.setattr("bytefusion.graphs.export.export", overwrite)
    with pytest.raises(BytefusionError, match="changed while it was in use"):
        Stages(model, BuildSettings(cache_dir=tmp_path)).onnx("unet", Shapes())
    assert not list(tmp_path.glob("onnx/unet*"))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("options", "decoder"),
    [
        ({"precision": "int8"}, "int8"),
        ({"precision": "int8", "vae_precision": "fp16"}, "fp16"),
        ({"precision": "int8", "backend": "onnxruntime"}, "int8"),
        ({"precision": "fp8", "float_precision": "fp32"}, "fp32"),
    ],
    ids=str,
)
def test_int8_takes_in_sdxls_decoder_where_it_has_kernels(real_vae, options, decoder):
    stages = Stages(real_vae, BuildSettings(device="cpu", **options))
    assert stages.precision("vae_decoder") == decoder
    assert not stages.precision("vae_encoder").quantized
