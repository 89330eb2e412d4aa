from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from bytefusion import BytefusionError, Pipeline
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.modules import TorchModule
from bytefusion.models.rescale import MARGIN
from demo_model.scenes import Scene, read
from demo_model.score import verdicts
from oracle import PROMPT, assert_alike, scale_weights, stock_images


def test_the_demo_model_draws_scenes_that_it_never_saw(demo):
    right = verdicts(demo(backend="openvino", precision="fp32"), seeds=2)[1]
    assert sum(right) >= 0.9 * len(right)
    assert sum(path.stat().st_size for path in DEMO.rglob("*")) < 25e6


def test_the_scene_reader_rejects_wrong_pictures():
    (heart,) = stock_images(steps=20)
    assert read(heart) == Scene("heart", "red", "white")
    assert read(heart.rotate(180)) != Scene("heart", "red", "white")
    assert read(Image.blend(heart, Image.effect_noise(heart.size, 99).convert("RGB"), 0.4)) is None


@pytest.mark.parametrize(("precision", "level"), [("int8", 2.5), ("int8", 4), ("fp8", 4)])
def test_8_bit_images_stay_close_to_float(demo, precision, level):
    result = demo(backend="openvino", precision=precision, quant_level=level)(PROMPT)
    assert_alike(result.images, stock_images(steps=20), {"int8": 38, "fp8": 28}[precision])
    label = {"int8": "INT8", "fp8": "FP8 (emulated)"}[precision]
    assert result.latency.modules[2].precision == label


def test_the_rest_of_an_8_bit_pipeline_takes_the_precisions_asked_for(demo):
    pipe = demo(backend="openvino", precision="int8", float_precision="fp32", vae_precision="int8")
    result = pipe(PROMPT)
    assert [m.precision for m in result.latency.modules[:4]] == ["FP32", "FP32", "INT8", "INT8"]
    assert_alike(result.images, stock_images(steps=20), 32)


def test_the_latency_table_counts_real_calls(demo):
    pipe = demo(backend="openvino", precision="fp32")
    latency = pipe(
        PROMPT, steps=3, batch_count=2, negative_prompt="blue", num_warmup_runs=1
    ).latency
    calls = {module.name: module.calls for module in latency.modules}
    assert calls == {"CLIP": 2, "CLIP 2": 2, "UNet": 6, "VAE-Dec": 2, "Other": 2}
    assert all(module.ms > 0 for module in latency.modules)
    assert "warm-up" in latency.setup_ms
    assert pipe(PROMPT, steps=3).latency.setup_ms == {}


def test_kept_embeddings_and_keys_never_serve_another_prompt(demo):
    pipe, other = demo(backend="openvino", precision="fp32"), "a green triangle on white"
    pipe(PROMPT, steps=3, negative_prompt=other)
    for prompt, negative in ((other, PROMPT), (PROMPT, None)):
        result = pipe(prompt, steps=3, negative_prompt=negative)
        assert "CLIP 2 (cached)" in str(result.latency)
        expected = stock_images(prompt=prompt, steps=3, negative_prompt=negative)
        assert_alike(result.images, expected, 50)


def test_one_seed_repeats_exactly_even_across_threads(demo):
    pipe = demo(backend="openvino", precision="fp32")

    def draw(seed):
        return pipe(PROMPT, steps=3, seed=seed).images[0].tobytes()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(draw, range(3))) == list(map(draw, range(3)))


def test_a_warm_run_loads_no_pytorch_weights(demo, monkeypatch):
    first = demo(backend="openvino", precision="int8")(PROMPT, steps=2)
    monkeypatch.delattr(TorchModule, "__init__")
    second = Pipeline.load("demo", backend="openvino", precision="int8")(PROMPT, steps=2)
    assert set(second.latency.setup_ms) == {"load", "first call"}
    assert second.images[0].tobytes() == first.images[0].tobytes()


def test_a_prompt_is_never_cut_short(demo):
    pipe = demo(backend="torch", precision="fp32")
    for length in (74, 75, 160):
        red, blue = (pipe("a " * length + last, steps=1).images[0] for last in ("red", "blue"))
        assert red.tobytes() != blue.tobytes()


def test_what_has_no_effect_is_reported(demo, caplog):
    pipe = demo(backend="torch", precision="fp32")
    pipe("A red Lighthouse", steps=1, guidance_scale=1, negative_prompt="blue")
    assert "does not know: lighthouse." in caplog.text
    assert "circle, square" in caplog.text
    assert "--model xl-1.0" in caplog.text
    assert "negative prompt has no effect" in caplog.text


def test_a_vae_that_overflows_fp16_still_draws_with_fp16(model):
    scale_weights(model, "vae", {"decoder.conv_in.weight": 3e5})
    pipe = Pipeline.load(model, backend="torch", precision="fp32", vae_precision="fp16")
    result = pipe(PROMPT, steps=1)
    assert [m.precision[:4] for m in result.latency.modules[2:4]] == ["FP32", "FP16"]
    assert pipe.stages.fitted("vae_decoder").stream_divisor > MARGIN  # it would have overflowed
    assert_alike(result.images, stock_images(folder=model, steps=1), 35)


def test_an_overflow_is_an_error_that_names_the_module(model):
    scale_weights(model, "unet", {"conv_in.weight": 1e6})
    with pytest.raises(BytefusionError, match="UNet gave NaN or infinity in FP16"):
        Pipeline.load(model, backend="torch", precision="fp16")(PROMPT, steps=1)


def test_nan_in_the_middle_of_a_run_is_an_error(demo, monkeypatch):
    monkeypatch.setattr("bytefusion.pipelines.denoise._guided", lambda x, _: x[:1] * float("inf"))
    with pytest.raises(BytefusionError, match="UNet gave NaN or infinity"):
        demo(backend="torch", precision="fp32")(PROMPT, steps=3)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (None, {}, "Give a prompt"),
        ([], {}, "Give a prompt"),
        ({"prompt": "red"}, {}, "Give a prompt"),
        ("red", {"negative_prompt": ["blue"]}, "one string"),
        ("red", {"steps": True}, "whole number"),
        ("red", {"num_inference_steps": 3}, "no option 'num_inference_steps'. It takes height"),
    ],
)
def test_wrong_arguments_name_the_cause(demo, prompt, options, message):
    with pytest.raises(BytefusionError, match=message):
        demo(backend="torch", precision="fp32")(prompt, **options)
