"""The real thing. Run with `pytest -m gpu` on a machine with an NVIDIA GPU."""

import pytest
import torch

from bytefusion import BytefusionError, Pipeline, bench
from bytefusion.engines import registry
from bytefusion.engines.tensorrt.cuda import Gpu
from bytefusion.models.components import Shapes
from bytefusion.pipelines.checks import reference_of
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import PROMPT, assert_alike, stock_images

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("precision", "decibels"), [("fp32", 40), ("fp16", 35), ("bf16", 25), ("int8", 22), ("fp8", 22)]
)
@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx", "onnxruntime", "torch"])
def test_a_gpu_draws_the_same_picture(backend, precision, decibels):
    options = {"backend": backend, "device": "cuda", "precision": precision}
    try:
        registry.choose(BuildSettings(**options), building=True, running=True)
    except BytefusionError as error:
        pytest.skip(str(error))
    pipe = Pipeline.load("demo", **options)
    for size in ({}, {"height": 120, "width": 144, "batch_size": 2}):
        result = pipe(PROMPT, steps=20, **size)
        assert_alike(result.images, stock_images(steps=20, **size), decibels)
        assert result.images[0].tobytes() == pipe(PROMPT, steps=20, **size).images[0].tobytes()
        assert all(module.ms > 0 for module in result.latency.modules if module.calls)


@pytest.mark.parametrize("negative_prompt", [None, "a blue square"])
def test_each_prompt_gets_the_right_graph(negative_prompt):
    """A zero negative prompt selects the graph that skips its cross-attention."""
    pipe = Pipeline.load("demo", backend="torch", device="cuda", precision="fp16")
    pipe("a green ring on black", steps=2, negative_prompt=None if negative_prompt else "a ring")
    for guidance_scale in (2, 1, 2):
        options = {"steps": 8, "guidance_scale": guidance_scale, "negative_prompt": negative_prompt}
        assert_alike(pipe(PROMPT, **options).images, stock_images(**options), 40)


def test_a_pipeline_survives_inference_mode_and_a_new_size():
    pipe = Pipeline.load("demo", backend="torch", device="cuda", precision="fp16")
    with torch.inference_mode():
        pipe("a green ring on black", steps=2)
    assert_alike(pipe(PROMPT, steps=8).images, stock_images(steps=8), 40)
    prompt, options = "a blue square on white", {"steps": 8, "height": 120, "width": 144}
    assert_alike(pipe(prompt, **options).images, stock_images(prompt, **options), 40)


def test_an_int8_decoder_matches_the_float_one():
    options = {"backend": "torch", "device": "cuda", "precision": "fp16"}
    expected = Pipeline.load("demo", **options)(PROMPT, steps=8).images
    actual = Pipeline.load("demo", vae_precision="int8", **options)(PROMPT, steps=8).images
    assert_alike(actual, expected, 35)


def test_bench_sees_the_gpus_memory():
    speeds = bench("demo", ["fp16"], rounds=1, cold=False, device="cuda", steps=4)
    assert [entry.failure for entry in speeds.entries] == [None] * 2
    assert all(entry.gpu_bytes for entry in speeds.entries)


def test_a_captured_graph_reads_new_values():
    gpu = Gpu(torch.device("cuda", torch.cuda.device_count() - 1))
    source, target = (gpu.empty((4,), torch.float32) for _ in range(2))
    with gpu.stream():
        replay = gpu.capture(lambda: torch.mul(source, 2, out=target) is target)
    source.fill_(3)
    with gpu.stream():
        replay()
    assert target.tolist() == [6] * 4


def test_a_gpu_that_is_not_there_is_a_clear_error():
    with pytest.raises(BytefusionError, match="there is no cuda:99"):
        Pipeline.load("demo", backend="torch", device="cuda:99")


def test_kernels_are_timed_inside_a_graph():
    stages = Stages("demo", BuildSettings(backend="torch", device="cuda", precision="fp16"))
    shapes, name = Shapes(2, 16, 16), "unet"
    (job,) = stages.jobs(name, shapes)
    reference = reference_of(stages, name, shapes)
    inputs = {n: torch.cat([reference[n]] * 2).cuda() for n in stages.components[name].inputs}
    first, second = stages.backend.time_kernels(job, stages.engine(name, shapes).folder, inputs, 2)
    assert [kernel for kernel, _ in first] == [kernel for kernel, _ in second]
    assert len(first) > 100 and all(0 < ms < 50 for _, ms in second)


def test_low_vram_draws_the_same_picture_and_leaks_nothing():
    options = {"backend": "torch", "device": "cuda", "precision": "fp16"}
    expected = Pipeline.load("demo", **options)(PROMPT, steps=3).images
    pipe, held = Pipeline.load("demo", low_vram=True, **options), []
    for _ in range(3):
        assert_alike(pipe(PROMPT, steps=3).images, expected, 50)
        held.append(torch.cuda.memory_allocated())
    assert held[2] <= held[1]
