"""The run side, against the strict double."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

import adapters
from bytefusion import BytefusionError, Pipeline
from bytefusion.engines import tensorrt
from bytefusion.models.components import Shapes
from oracle import PROMPT, assert_alike, psnr, stock_images

pytest.importorskip("tensorrt_rtx")
import tensorrt_double as double

lora_files = adapters.lora_files
both = pytest.mark.parametrize("rtx", [False, True], ids=["tensorrt", "tensorrt-rtx"])
LATENTS = {"latents": torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(0))}


@pytest.fixture
def rtx():
    return False


@pytest.fixture
def gpu(monkeypatch, rtx):
    gpu = double.Gpu()
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(tensorrt.cuda, "Gpu", lambda device: gpu)
    monkeypatch.setattr(tensorrt, "build_engine", double.write_plan)
    monkeypatch.setattr(tensorrt.TensorRTRTX, "_trt", double.module(gpu, rtx))
    monkeypatch.setattr(tensorrt.TensorRTRTX, "require", lambda self, running: None)
    yield gpu
    assert not gpu.faults


@pytest.fixture
def load(gpu, tmp_path):
    options = {"target": "sm89", "precision": "fp32", "engine_dir": tmp_path}
    return partial(Pipeline.load, "demo", backend="tensorrt-rtx", **options)


@pytest.fixture
def pipe(load):
    return load()


@pytest.fixture
def decoder(pipe, tmp_path):
    """Loads the decoder afresh, with a kernel cache of this test's own."""
    stages, shapes = pipe.stages, Shapes(1, 4, 4)
    job = replace(stages._job("vae_decoder", shapes), scratch=tmp_path)
    return partial(stages.backend.load, job, stages.engine("vae_decoder", shapes).folder)


@both
def test_engines_share_one_scratch_buffer_and_replay_graphs(gpu, pipe):
    options = {"steps": 5, "guidance_scale": 5, "negative_prompt": "a blue square", "seed": 7}
    assert_alike(pipe(PROMPT, **options).images, stock_images(**options), 50)
    assert len(gpu.scratch_used) == 1
    # The check's second call runs both parts of the UNet. Keys and values run once for the image.
    assert (gpu.enqueues, gpu.replays) == (5, 2 + (2 + 2 + 1 + 5 + 1))


def test_a_larger_size_moves_the_scratch_buffer_and_captures_again(gpu, pipe):
    pipe("a red circle", steps=1)
    options = {"steps": 5, "height": 120, "width": 144}
    assert_alike(pipe(PROMPT, **options).images, stock_images(**options), 50)
    assert gpu.enqueues == 10


@both
def test_low_vram_holds_one_engine_and_only_the_scratch_that_it_needs(gpu, load):
    pipe = load(low_vram=True)
    assert_alike(pipe(PROMPT, steps=5).images, stock_images(steps=5), 50)
    assert gpu.peak_engines == 2  # the UNet's two parts
    first = list(gpu.scratch_sizes)
    pipe("a red circle", steps=1)
    assert gpu.scratch_sizes == first * 2
    assert max(first[:-1]) < first[-1]  # the decoder's, which would otherwise have stayed
    del pipe
    assert not gpu.memory
    assert gpu.alive.total() == 0


@pytest.mark.parametrize("known", [True, False])
def test_a_dynamic_engine_takes_the_scratch_of_the_shape_in_hand(gpu, pipe, known):
    gpu.failing |= set() if known else {"update_device_memory_size_for_shapes"}
    pipe.build(height="64-512", width="64-512", batch_size="1-4")
    options = {"steps": 5, "height": 120, "width": 144}
    assert_alike(pipe(PROMPT, **options).images, stock_images(**options), 50)
    assert set(gpu.scratch_sizes) == {64 * 3 * (120 * 144 if known else 512 * 512)}


@pytest.mark.parametrize("rtx", [True])
def test_compiled_kernels_are_kept_for_the_next_load(gpu, decoder, tmp_path):
    for _ in range(2):
        decoder()(LATENTS)
    assert gpu.compilations == 1
    (kept,) = tmp_path.glob("tensorrt-rtx-kernels-*")
    kept.write_bytes(b"damaged")
    for _ in range(2):
        decoder()(LATENTS)
    assert gpu.compilations == 2


@both
def test_profiling_leaves_later_calls_as_they_were(gpu, pipe, decoder):
    engine = decoder()
    expected = engine(LATENTS)["image"]
    times = engine.layer_times({"latents": -LATENTS["latents"]})
    assert times == engine.layer_times(LATENTS) == [("image", 1.0)]
    pipe(PROMPT, steps=1)  # which moves the scratch buffer, so the call is captured again
    replays = gpu.replays
    assert all(engine(LATENTS)["image"].equal(expected) for _ in range(2))
    assert (gpu.replays, times) == (replays + 1, [("image", 1.0)])


def test_the_inspector_sees_the_shapes_in_hand(gpu, decoder):
    engine = decoder()
    assert json.loads(engine.inspected()) == {"latents": [1, 4, 4, 4]}
    gpu.failing.add("get_engine_information")
    with pytest.raises(RuntimeError, match="get_engine_information failed"):
        engine.inspected()


def test_an_input_of_another_shape_is_not_broadcast(decoder):
    with pytest.raises(ValueError, match=r"latents is \[1, 4, 1, 4\], not \[1, 4, 4, 4\]"):
        decoder()({"latents": torch.zeros(1, 4, 1, 4)})


def test_an_engine_that_cannot_be_captured_still_runs(gpu, pipe, caplog):
    gpu.capturable = False
    assert_alike(pipe(PROMPT, steps=5).images, stock_images(steps=5), 50)
    assert gpu.replays == 0
    assert "UNet cannot be a CUDA graph" in caplog.text


@pytest.mark.parametrize("rtx", [True])
@pytest.mark.parametrize(
    "call",
    [
        "deserialize_cuda_engine",
        "create_execution_context",
        "set_runtime_cache",
        "matching the type",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_every_status_is_checked(gpu, pipe, tmp_path, call):
    gpu.failing.add(call)
    reason = "Version tag does not match" if call.startswith("deserialize") else "no reason"
    with pytest.raises(BytefusionError, match=f"(UNet|CLIP failed): {call}.* failed: {reason}"):
        pipe(PROMPT, steps=1)
    assert list(tmp_path.glob("text_encoder-*")), "a busy GPU must not cost a built engine"


def draw(pipe):
    return pipe(PROMPT, steps=adapters.STEPS).images


@both
def test_refits_leave_nothing_of_earlier_loras(gpu, load, tmp_path, lora_files, rtx):
    pipe, (a, b) = load(refit=True, onnx_dir=lora_files.onnx), (lora_files.a, lora_files.b)
    seen, engines = [draw(pipe)], sorted(tmp_path.iterdir())
    for loras in (a, b, a):
        pipe.set_loras(loras)
        seen.append(draw(pipe))
        assert_alike(seen[-1], adapters.stock_images((loras, 1)), 50)
    assert [path.name for path in gpu.loads].count("prompt.onnx") == 1
    pipe.set_loras(None)
    assert (draw(pipe), seen[1]) == (seen[0], seen[3])
    assert sorted(tmp_path.iterdir()) == engines


def test_new_keys_and_values_reach_a_prompt_that_was_seen(gpu, load, lora_files):
    stages, shapes = load(refit=True, onnx_dir=lora_files.onnx).stages, Shapes(1, 8, 8)
    unet, built = stages.components["unet"], stages.engine("unet", shapes)
    inputs = {name: torch.randn(unet.shape(name, shapes)) for name in unet.inputs}
    before = (engine := stages.load("unet", shapes, built))(inputs)["prediction"]
    stages.set_loras(lora_files.a)
    stages.refit("unet", shapes, built, engine)
    expected = stages.load("unet", shapes, built)(inputs)["prediction"]
    assert engine(inputs)["prediction"].equal(expected)
    assert not before.allclose(expected, atol=0.01)


def test_an_encoders_lora_refits_only_that_encoder(gpu, load, lora_files):
    pipe = load(refit=True, onnx_dir=lora_files.onnx)
    draw(pipe)
    gpu.loads.clear()
    pipe.set_loras(lora_files.text)
    assert_alike(draw(pipe), adapters.stock_images((lora_files.text, 1)), 50)
    assert [path.parent.name.split("-")[0] for path in gpu.refits] == ["text_encoder_2"]
    assert not gpu.loads


@pytest.mark.parametrize(
    ("precision", "level", "name", "weights"),
    [("int8", 1, "b", (0.5, 1.3, -0.5)), ("fp8", 4, "a", (1.3,))],
    ids=["int8", "fp8"],
)
def test_one_8_bit_engine_takes_every_strength(
    gpu, load, tmp_path, lora_files, precision, level, name, weights
):
    options = {"float_precision": "fp32", "vae_precision": "fp32", "onnx_dir": lora_files.onnx}
    pipe = load(refit=True, precision=precision, quant_level=level, **options)
    lora = getattr(lora_files, name)
    plain, engines = draw(pipe), sorted(tmp_path.iterdir())
    for weight in weights:
        pipe.set_loras([(lora, weight)])
        expected = adapters.stock_images((lora, weight))
        assert_alike(draw(pipe), expected, psnr(*plain, *expected) + 6)
    pipe.set_loras([(lora, 0)])
    assert draw(pipe) == plain
    assert sorted(tmp_path.iterdir()) == engines


@pytest.mark.parametrize("call", ["refit_from_file", "refit_cuda_engine"])
def test_a_refit_that_fails_leaves_the_pipeline_as_it_was(gpu, load, lora_files, call):
    pipe = load(refit=True, onnx_dir=lora_files.onnx, loras=lora_files.text)
    before = draw(pipe)
    assert_alike(before, adapters.stock_images((lora_files.text, 1)), 50)
    gpu.failing.add(call)
    with pytest.raises(BytefusionError, match=f"(?s)not refit .*{call} failed.*Leave out --refit"):
        pipe.set_loras(lora_files.a)
    gpu.failing.clear()
    assert draw(pipe) == before


def test_a_refit_that_does_not_take_is_caught(gpu, load, tmp_path, lora_files, monkeypatch):
    pipe = load(refit=True, onnx_dir=lora_files.onnx)
    draw(pipe)
    monkeypatch.setattr(tensorrt.run, "_send_weights", lambda *_: None)
    with pytest.raises(BytefusionError, match="UNet in FP32 differs from PyTorch"):
        pipe.set_loras(lora_files.b)
    assert list(tmp_path.glob("unet-*")), "the engine is still right for other LoRAs"


def test_the_double_rejects_what_the_bindings_would(gpu):
    runtime = double.module(gpu, rtx=True).Runtime(double.real.Logger())
    with pytest.raises(AssertionError, match="fits none"):
        runtime.deserialize_cuda_engine(b"{}", 0)
