"""LCM UNets, and models whose scheduler config is wrong or incomplete, against stock diffusers."""

import json

import diffusers
import pytest
import torch

import single_files
from adapters import named, write
from bytefusion import BytefusionError, Pipeline, accelerate
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.components import components_of
from bytefusion.models.lora import with_loras
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines.schedulers import make_scheduler
from bytefusion.settings import BuildSettings
from companions import outline
from oracle import PROMPT, assert_alike, psnr, stock_images

FLOAT = {"backend": "torch", "precision": "fp32", "device": "cpu"}
SIZE = {"height": 64, "width": 64}
SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
EDM_CLASS = "EDMDPMSolverMultistepScheduler"


def load_stock(directory, pipeline_class=diffusers.StableDiffusionXLPipeline, **components):
    pipeline = pipeline_class.from_pretrained(directory, dtype=torch.float32, **components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_stock(pipeline, **options):
    generator = torch.Generator().manual_seed(0)
    return pipeline(PROMPT, num_inference_steps=2, generator=generator, **SIZE, **options).images


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_lcm_reads_the_guidance_scale_in_place_of_cfg(companion, backend, caplog):
    directory = companion("lcm")
    pipeline = Pipeline.load(directory, **FLOAT | {"backend": backend})
    images = []
    for scale in (2, 8):
        options = {"steps": 2, "guidance_scale": scale, **SIZE}
        images += pipeline(PROMPT, negative_prompt="blue", **options).images
        assert_alike(images[-1:], stock_images(folder=directory, **options), 50)
    assert psnr(*images) < 45
    assert pipeline.stages.shapes("unet", pipeline.drawn).batch == 1
    assert "negative prompt has no effect on a UNet with a guidance embedding" in caplog.text


def test_controlnet_does_not_read_the_guidance_embedding(companion):
    controlnet = diffusers.ControlNetModel.from_pretrained(companion("controlnet"))
    pipeline_class = diffusers.StableDiffusionXLControlNetPipeline
    stock = load_stock(companion("lcm"), pipeline_class, controlnet=controlnet)
    control_image = outline((64, 64))
    pipeline = Pipeline.load(companion("lcm"), controlnet=companion("controlnet"), **FLOAT)
    images = pipeline(PROMPT, steps=2, guidance_scale=8, control_image=control_image).images
    assert_alike(images, generate_stock(stock, guidance_scale=8, image=control_image), 50)


def test_accelerated_lcm_pipeline_matches_stock(companion):
    stock = load_stock(companion("lcm"))
    expected = generate_stock(stock, guidance_scale=8)
    assert_alike(generate_stock(accelerate(stock, **FLOAT), guidance_scale=8), expected, 50)


def test_lcm_calibrates_and_runs_in_int8(companion):
    calibration = {"calibration_size": 4, "calibration_steps": 2, "float_precision": "fp32"}
    pipeline = Pipeline.load(companion("lcm"), **FLOAT | {"precision": "int8"}, **calibration)
    (image,) = pipeline(PROMPT, steps=2, guidance_scale=2, **SIZE).images
    same_scale_psnr, other_scale_psnr = (
        psnr(image, *stock_images(folder=companion("lcm"), steps=2, guidance_scale=scale, **SIZE))
        for scale in (2, 8)
    )
    assert same_scale_psnr > other_scale_psnr + 3


def test_lcm_single_file_needs_only_base_configs(companion, model, tmp_path):
    (model / "bytefusion.json").unlink()
    path = single_files.write(tmp_path / "a.safetensors", single_files.checkpoint(companion("lcm")))
    pipeline = Pipeline.load(path, model_config=model, **FLOAT)
    expected = stock_images(folder=companion("lcm"), steps=4, guidance_scale=8, **SIZE)
    assert_alike(pipeline(PROMPT, **SIZE).images, expected, 50)


def test_lora_changes_the_guidance_projection(companion, tmp_path):
    layers = {"time_embedding.cond_proj": (torch.ones(1, 256), torch.ones(32, 1))}
    path = write(tmp_path / "lora.safetensors", named("unet.", layers))
    checkpoint = open_checkpoint(companion("lcm"))
    base = components_of(checkpoint)["unet"].guidance_projection
    merged = components_of(with_loras(checkpoint, path))["unet"].guidance_projection
    assert torch.allclose(merged, base + 1)


def test_tcd_scheduler_has_eta_0_3(demo):
    stock = load_stock(DEMO)
    stock.scheduler = diffusers.TCDScheduler.from_config(stock.scheduler.config)
    images = demo(**FLOAT)(PROMPT, steps=2, scheduler="tcd", **SIZE).images
    assert_alike(images, generate_stock(stock, guidance_scale=2, eta=0.3), 50)


def test_prediction_type_option_corrects_a_directory(model, edit_json, cli):
    edit_json(model / SCHEDULER_CONFIG, prediction_type="epsilon")
    pipeline = Pipeline.load(model, prediction_type="v_prediction", **FLOAT)
    assert_alike(pipeline(PROMPT, steps=2, **SIZE).images, stock_images(steps=2, **SIZE), 50)
    uncorrected = Pipeline.load(model, **FLOAT)
    assert pipeline.stages.digest("scheduler") != uncorrected.stages.digest("scheduler")
    with pytest.raises(BytefusionError, match="--prediction-type is one of epsilon, v_prediction"):
        BuildSettings(prediction_type="velocity")
    zero_snr = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    edit_json(model / SCHEDULER_CONFIG, _class_name="DDIMScheduler", **zero_snr)
    arguments = ["txt2img", PROMPT, "--model", model, "--backend", "torch", "--fp32", "--steps", 1]
    assert "starts at zero SNR" in cli(*arguments).output
    assert cli(*arguments, "--prediction-type", "V_PREDICTION").exit_code == 0


@pytest.mark.parametrize(
    ("scheduler", "expected_scheduler"), [(None, "DPM++ 2M"), ("Euler", "Euler")]
)
def test_mislabeled_edm_scheduler_follows_the_betas(model, caplog, scheduler, expected_scheduler):
    config = json.loads((model / SCHEDULER_CONFIG).read_text())
    config = {key: value for key, value in config.items() if value is not None}
    getattr(diffusers, EDM_CLASS).from_config(config).save_pretrained(model / "scheduler")
    images = Pipeline.load(model, **FLOAT)(PROMPT, steps=3, scheduler=scheduler, **SIZE).images
    assert_alike(images, stock_images(steps=3, scheduler=expected_scheduler, **SIZE), 50)
    assert f"names {EDM_CLASS}" in caplog.text


@pytest.mark.parametrize(
    ("config_file", "changes"),
    [
        (SCHEDULER_CONFIG, {"sigma_max": 120}),
        ("vae/config.json", {"latents_mean": [0.1] * 4, "latents_std": [2] * 4}),
    ],
)
def test_edm_model_with_leftover_betas_keeps_its_scheduler(model, edit_json, config_file, changes):
    edit_json(model / SCHEDULER_CONFIG, _class_name=EDM_CLASS)
    edit_json(model / config_file, **changes)
    assert open_checkpoint(model).configs["scheduler"]["_class_name"] == EDM_CLASS


@pytest.mark.parametrize("name", ["DDIM", "DDPM", "LCM", "TCD"])
def test_epsilon_prediction_at_zero_snr_is_rejected(name):
    config = open_checkpoint("demo").configs["scheduler"]
    config |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    make_scheduler(config, name, 4)
    with pytest.raises(BytefusionError, match=r"zero SNR.*--prediction-type v_prediction"):
        make_scheduler(config | {"prediction_type": "epsilon"}, name, 4)
