"""The same seed gives stock diffusers' picture, on every back end."""

import pytest

from bytefusion import Pipeline
from oracle import PROMPT, SCHEDULERS, assert_alike, psnr, stock_images

CASES = [
    *({"scheduler": name} for name in SCHEDULERS),
    {"guidance_scale": 5, "negative_prompt": "a blue square", "seed": 7},
    {"guidance_scale": 5, "negative_prompt": ""},
    {"guidance_scale": 0},
    {"guidance_scale": 1},
    {"batch_size": 3, "scheduler": "EulerA", "height": 136, "width": 128},
    {"height": 120, "width": 144},
    {"height": 8, "width": 24},
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_fp32_matches_diffusers(demo, backend, case):
    ours = demo(backend=backend, precision="fp32")(PROMPT, steps=5, **case)
    assert_alike(ours.images, stock_images(steps=5, **case), 50)


def test_the_measure_tells_settings_apart():
    (plain,) = stock_images(steps=5, scheduler="Euler")
    assert psnr(plain, *stock_images(steps=5, scheduler="UniPC")) < 50
    assert psnr(plain, *stock_images(steps=5, guidance_scale=1)) < 50


@pytest.mark.parametrize(
    ("backend", "precision", "decibels"),
    [
        ("openvino", "fp16", 40),
        ("openvino", "bf16", 25),
        ("onnxruntime", "fp16", 40),
        ("torch", "bf16", 25),
    ],
)
def test_16_bit_floats_stay_close(demo, backend, precision, decibels):
    ours = demo(backend=backend, precision=precision)(PROMPT, steps=5)
    assert_alike(ours.images, stock_images(steps=5), decibels)


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("scheduler/scheduler_config.json", {"prediction_type": "epsilon"}),
        (
            "scheduler/scheduler_config.json",
            {"_class_name": "EulerAncestralDiscreteScheduler", "timestep_spacing": "trailing"},
        ),
        ("model_index.json", {"force_zeros_for_empty_prompt": False}),
        ("vae/config.json", {"latents_mean": [0.3, 0, 0, 0], "latents_std": [1, 0.8, 1, 1]}),
    ],
    ids=["epsilon", "own scheduler", "no zeros", "latent moments"],
)
def test_the_checkpoints_own_config_is_honoured(model, edit_json, file, keys):
    edit_json(model / file, **keys)
    if "_class_name" in keys:
        edit_json(model / "model_index.json", scheduler=["diffusers", keys["_class_name"]])
    expected = stock_images(folder=model, steps=5)
    assert psnr(*expected, *stock_images(steps=5)) < 50
    pipe = Pipeline.load(model, backend="torch", device="cpu", precision="fp32")
    assert_alike(pipe(PROMPT, steps=5).images, expected, 50)


def test_image_i_of_a_run_uses_seed_plus_i(demo):
    pipe, other = demo(backend="torch", precision="fp32"), "a green ring on black"
    result = pipe([PROMPT, other], steps=2, seed=10, batch_size=2, batch_count=2)
    assert result.seeds == list(range(10, 18))
    assert result.prompts == [PROMPT] * 4 + [other] * 4
    assert_alike(result.images[3:4], stock_images(steps=2, seed=13), 50)
    assert_alike(result.images[4:5], stock_images(other, steps=2, seed=14), 50)
