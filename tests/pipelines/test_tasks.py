"""img2img, inpainting, ControlNets and the refiner, each against its stock diffusers pipeline."""

from functools import cache

import diffusers
import numpy as np
import pytest
import torch

from bytefusion import BytefusionError, Pipeline
from bytefusion.models.checkpoint import DEMO
from companions import left_half, outline, picture
from oracle import PROMPT, SCHEDULERS, assert_alike, psnr, stock_images

FLOAT = {"backend": "torch", "precision": "fp32"}


@cache
def _stock(task, folder, controlnets):
    nets = [diffusers.ControlNetModel.from_pretrained(path) for path in controlnets]
    kind = getattr(diffusers, f"StableDiffusionXL{'ControlNet' * bool(nets)}{task}Pipeline")
    more = {"controlnet": nets if len(nets) > 1 else nets[0]} if nets else {}
    pipe = kind.from_pretrained(folder, dtype=torch.float32, **more)
    pipe.set_progress_bar_config(disable=True)
    return pipe, pipe.scheduler


def stock(task, folder=DEMO, controlnets=(), *, steps=6, scheduler=None, seed=0, **options):
    pipe, own = _stock(task, folder, controlnets)
    kind, overrides = SCHEDULERS.get(scheduler, (type(own), {}))
    pipe.scheduler = kind.from_config(own.config, **overrides)
    usual = {"generator": torch.Generator().manual_seed(seed), "guidance_scale": 2}
    return pipe(PROMPT, num_inference_steps=steps, **usual | options).images


def rows(result):
    return {module.name: module.calls for module in result.latency.modules}


@pytest.mark.parametrize(
    "case",
    [
        *({"scheduler": name, "strength": 0.6} for name in SCHEDULERS),
        {"steps": 10},
        {"strength": 1, "guidance_scale": 0},
    ],
    ids=str,
)
def test_img2img_matches_diffusers(demo, case):
    ours = demo(**FLOAT)(PROMPT, input_image=picture(), **{"steps": 6} | case)
    assert_alike(ours.images, stock("Img2Img", image=picture(), **case), 50)
    assert psnr(*ours.images, *stock_images(steps=6)) < 45
    assert rows(ours)["VAE-Enc"] == 1


@pytest.mark.parametrize("channels", [4, 9])
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"strength": 1, "scheduler": "EulerA"},
        {"strength": 0.7, "scheduler": "DPM++ 2M", "guidance_rescale": 0.7},
        {"strength": 0.7, "scheduler": "DDPM", "guidance_scale": 1},
    ],
    ids=str,
)
def test_inpaint_matches_diffusers(demo, companion, channels, case):
    folder = companion("inpainter") if channels == 9 else DEMO
    pipe = demo(**FLOAT) if channels == 4 else Pipeline.load(folder, device="cpu", **FLOAT)
    ours = pipe(
        PROMPT, input_image=picture(), mask=left_half(), steps=6, seed=2, batch_size=2, **case
    )
    theirs = stock("Inpaint", folder, image=picture(), mask_image=left_half(), seed=3, **case)
    assert_alike(ours.images[1:], theirs, 50)
    whole = left_half().point(lambda _: 255)
    assert (
        psnr(*theirs, *stock("Inpaint", folder, image=picture(), mask_image=whole, seed=3, **case))
        < 45
    )


def test_an_inpainting_unet_draws_from_text_by_repainting_everything(companion):
    folder, whole = companion("inpainter"), left_half().point(lambda _: 255)
    ours = Pipeline.load(folder, backend="openvino", precision="fp32")(PROMPT, steps=6)
    theirs = stock("Inpaint", folder, image=picture(), mask_image=whole, strength=1)
    assert_alike(ours.images, theirs, 50)


def test_strength_0_only_passes_the_picture_through_the_vae(demo):
    result = demo(**FLOAT)(PROMPT, input_image=picture(), strength=0)
    assert rows(result)["UNet"] == 0 and "UNet x 0" in str(result.latency)
    assert_alike(result.images, [picture()], 22)


def test_fast_follows_the_steps_that_an_inpainting_makes(demo):
    options = {"input_image": picture(), "mask": left_half(), "steps": 20, "strength": 0.75}
    pipe = demo(backend="openvino", precision="fp32")
    fast = pipe(PROMPT, fast=True, **options)
    assert rows(fast)["UNet"] == 6
    whole, few = (pipe(PROMPT, **options | {"steps": n}).images for n in (20, 8))
    assert psnr(*fast.images, *whole) > psnr(*few, *whole) + 3


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_controlnets_match_diffusers(demo, companion, backend):
    nets = companion("controlnet"), companion("controlnet", seed=1, attention=False)
    pipe, size = demo(backend=backend, precision="fp32", controlnet=nets), (120, 136)
    for hints in ([outline(size), picture(size)], [picture(size), outline(size)]):
        ours = pipe(PROMPT, control_image=hints, controlnet_scale=[1, 0.5], steps=4)
        theirs = stock("", DEMO, nets, image=hints, controlnet_conditioning_scale=[1, 0.5], steps=4)
        assert_alike(ours.images, theirs, 50)
    assert (rows(ours)["ControlNet"], rows(ours)["ControlNet 2"]) == (4, 4)


def test_a_controlnet_follows_its_picture_and_at_scale_0_does_nothing(demo, companion):
    pipe = demo(**FLOAT, controlnet=companion("controlnet"))
    off, on = (pipe(PROMPT, control_image=outline(), controlnet_scale=s, steps=6) for s in (0, 1))
    assert_alike(off.images, stock_images(steps=6), 50)
    assert psnr(*on.images, *off.images) < 35
    assert psnr(*on.images, *pipe(PROMPT, control_image=picture(), steps=6).images) < 40


def test_a_controlnet_works_with_an_inpainting_unet_one_step_at_a_time(companion):
    folder, net = companion("inpainter"), companion("controlnet")
    pipe = Pipeline.load(folder, device="cpu", controlnet=net, low_vram=True, **FLOAT)
    loads, load = [], pipe.stages.load
    pipe.stages.load = lambda name, *rest: loads.append(name) or load(name, *rest)
    ours = pipe(PROMPT, input_image=picture(), mask=left_half(), control_image=outline(), steps=6)
    pictures = {"image": picture(), "mask_image": left_half(), "control_image": outline()}
    assert_alike(ours.images, stock("Inpaint", folder, (net,), strength=0.9999, **pictures), 50)
    assert len(loads) == len(set(loads))


@pytest.mark.parametrize(
    ("backend", "start", "case"),
    [
        ("openvino", None, {}),
        ("torch", 0.5, {"scheduler": "EulerA", "negative_prompt": "a blue square"}),
        ("torch", 0.6, {"scheduler": "DPM++ 2M Karras", "prompt_2": "a blue star"}),
        ("torch", 0.7, {"input_image": picture(), "strength": 0.8}),
    ],
)
def test_the_refiner_takes_over_the_latents(demo, companion, backend, start, case):
    folder = companion("refiner")
    pipe = demo(backend=backend, precision="fp32", refiner=folder)
    ours = pipe(PROMPT, steps=10, refiner_start=start, **case)
    shared = case | {"steps": 10, "generator": torch.Generator().manual_seed(0)}
    first = {"image": shared.pop("input_image")} if "input_image" in case else {}
    task = "Img2Img" if first else ""
    latents = stock(task, denoising_end=start or 0.8, output_type="latent", **first, **shared)
    theirs = stock("Img2Img", folder, image=latents, denoising_start=start or 0.8, **shared)
    assert_alike(ours.images, theirs, 50)
    assert psnr(*theirs, *pipe(PROMPT, steps=10, refiner_start=1, **case).images) < 45
    assert rows(ours)["Refiner"] + rows(ours)["UNet"] == 10 * case.get("strength", 1)


def test_it_says_when_only_the_refiner_runs(demo, companion, caplog):
    pipe = demo(**FLOAT, refiner=companion("refiner"))
    for strength, said in ((0.5, False), (0.15, True)):
        pipe.plan([PROMPT], input_image=picture(), strength=strength)
        assert ("Only the refiner runs" in caplog.text) is said


@pytest.mark.parametrize("prompt", ["a <lora:ink:0.8>", "(red:1.2, large:1.1)", "a BREAK red"])
def test_other_tools_prompt_syntax_gets_a_warning(demo, caplog, prompt):
    demo(**FLOAT).plan([prompt])
    assert "is read as plain text" in caplog.text


def test_inpainting_keeps_the_rest_through_the_refiner(demo, companion):
    pipe = demo(**FLOAT, refiner=companion("refiner"))
    result = pipe(PROMPT, input_image=picture(), mask=left_half(), steps=10, refiner_start=0.5)
    error = np.abs(np.asarray(result.images[0], float) - np.asarray(picture()))
    assert error[:, 88:].mean() < 8 < error[:, :56].mean()


@pytest.mark.parametrize(
    ("load", "call", "words"),
    [
        ({}, {"mask": left_half()}, "--mask needs an --input-image"),
        ({}, {"input_image": picture(), "strength": 1.5}, "from 0 to 1, not 1.5"),
        ({}, {"input_image": picture(), "strength": 0.1, "steps": 4}, "leaves none"),
        ({}, {"input_image": picture(), "mask": left_half((64, 128))}, "do not line up"),
        ({}, {"input_image": picture(), "steps": 20, "fast_calls": 7}, "more than the 6 steps"),
        ({}, {"input_image": picture(), "mask": outline(inset=0.26, width=3)}, "too thin"),
        ({}, {"scheduler": "DPM++2M-Karras", "timestep_spacing": "trailing"}, "its own steps"),
        ({}, {"control_image": outline()}, "0 ControlNets, 1 images"),
        ({}, {"controlnet_scale": 1}, "1 scales"),
        ({}, {"refiner_start": 0.5}, "needs a --refiner"),
        ({"controlnet"}, {}, "1 ControlNets, 0 images"),
        ({"refiner"}, {"steps": 1, "timestep_spacing": "trailing"}, "would not run"),
    ],
)
def test_what_cannot_be_drawn_is_refused_before_any_build(companion, tmp_path, load, call, words):
    pipe = Pipeline.load("demo", cache_dir=tmp_path, **{kind: companion(kind) for kind in load})
    with pytest.raises(BytefusionError, match=words):
        pipe(PROMPT, **call)
    assert not (tmp_path / "engines").exists()
