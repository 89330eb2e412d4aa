import shutil
from types import SimpleNamespace

import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import load_file, save_file

import single_files
from bytefusion import BytefusionError, Pipeline
from bytefusion.models import hub
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.files import listing
from bytefusion.models.opening import open_checkpoint
from bytefusion.settings import BuildSettings
from oracle import PROMPT, assert_alike, stock_images

UNET_FILE = "unet/diffusion_pytorch_model.safetensors"


def draw(model, backend="torch"):
    return Pipeline.load(model, backend=backend, device="cpu", precision="fp32")(PROMPT, steps=5)


def test_sharded_fp16_variants_with_published_names_load(model):
    unet = UNet2DConditionModel.from_pretrained(model / "unet", dtype=torch.float16)
    shutil.rmtree(model / "unet")
    unet.save_pretrained(model / "unet", variant="fp16", max_shard_size="4MB")
    path = model / "text_encoder/model.safetensors"
    old = {"text_model." + key.removeprefix("text_model."): x for key, x in load_file(path).items()}
    old["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    save_file(old, path.with_suffix(".fp16.safetensors"))
    path.unlink()
    (path,) = (model / "vae").glob("*.safetensors")
    save_file({k.replace("to_q", "query"): x.clone() for k, x in load_file(path).items()}, path)
    assert_alike(draw(model, "onnxruntime").images, stock_images(steps=5), 50)

    sorted((model / "unet").glob("*.safetensors"))[1].unlink()
    with pytest.raises(BytefusionError, match="lacks some shards of unet"):
        open_checkpoint(model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: shutil.rmtree(m / "text_encoder_2"), "no text_encoder_2/config.json"),
        (lambda m: (m / UNET_FILE).rename(m / "unet/model.bin"), "pickle"),
        (
            lambda m: (m / UNET_FILE).write_bytes(b"version https://git-lfs"),
            "not a whole safetensors",
        ),
        (lambda m: shutil.copy(m / "vae" / UNET_FILE[5:], m / UNET_FILE), "do not fit its config"),
        (lambda m: (m / "vae/config.json").write_text("{"), r"Cannot read .*config\.json"),
        (lambda m: (m / "tokenizer/vocab.json").write_text("{"), "Cannot read the tokenizer"),
    ],
)
def test_a_broken_folder_is_refused_by_cause(model, damage, message):
    damage(model)
    with pytest.raises(BytefusionError, match=message):
        draw(model)


@pytest.mark.parametrize(
    "keys",
    [
        {"in_channels": 8},
        {"time_cond_proj_dim": "256"},
        {"addition_time_embed_dim": None},
        {"projection_class_embeddings_input_dim": None},
        {"projection_class_embeddings_input_dim": 64},
        {"block_out_channels": 32},
    ],
)
def test_features_that_are_not_sdxls_are_refused(model, edit_json, keys):
    edit_json(model / "unet/config.json", **keys)
    with pytest.raises(BytefusionError, match=next(iter(keys))):
        open_checkpoint(model)


@pytest.mark.parametrize(
    ("name", "message"),
    [("xl-2", "no model 'xl-2'"), ("", "no model"), (DEMO / UNET_FILE, "a UNet alone")],
)
def test_what_is_not_a_model(name, message):
    with pytest.raises(BytefusionError, match=message):
        open_checkpoint(name)


@pytest.fixture
def fake_hub(model, edit_json, tmp_path, monkeypatch):
    """A Hub whose every repository is `model`, among the files that SDXL's also holds."""
    (model / "bytefusion.json").unlink()
    edit_json(model / "unet/config.json", sample_size=128)
    for path in list(model.glob("*/*.safetensors")):
        shutil.copy(path, path.with_suffix(".fp16.safetensors"))
    for extra in ("sd_xl_base_1.0.safetensors", "unet/model.onnx", "unet/flax_model.msgpack"):
        (model / extra).touch()
    local, requests = tmp_path / "hub", []

    def model_info(repository):
        requests.append(repository)
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=f) for f in listing(model)])

    def snapshot_download(repository, allow_patterns):
        for name in allow_patterns:
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(model / name, local / name)
        return str(local)

    def cached(repository, name):
        return str(local / name) if (local / name).exists() else None

    monkeypatch.setattr(hub.hub, "model_info", model_info)
    monkeypatch.setattr(hub.hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub.hub, "try_to_load_from_cache", cached)
    return local, requests


def test_only_needed_files_are_fetched_and_only_once(fake_hub):
    local, requests = fake_hub
    image = open_checkpoint("xl-1.0").image_settings()
    assert (image.width, image.steps, image.guidance_scale) == (1024, 30, 5)
    assert {name for name in listing(local) if not name.endswith((".json", ".txt"))} == {
        "text_encoder/model.fp16.safetensors",
        "text_encoder_2/model.fp16.safetensors",
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "vae/diffusion_pytorch_model.safetensors",
    }
    open_checkpoint("xl-1.0")
    assert requests == ["stabilityai/stable-diffusion-xl-base-1.0"]
    (local / "unet/diffusion_pytorch_model.fp16.safetensors").unlink()
    open_checkpoint("xl-1.0")
    assert len(requests) == 2


def test_turbo_has_its_own_defaults(fake_hub, model, edit_json):
    by_name = open_checkpoint("xl-turbo").image_settings()
    assert (by_name.width, by_name.steps, by_name.guidance_scale) == (512, 1, 0)
    edit_json(model / "unet/config.json", sample_size=64)
    turbo = {"_class_name": "EulerAncestralDiscreteScheduler", "timestep_spacing": "trailing"}
    edit_json(model / "scheduler/scheduler_config.json", **turbo)
    assert open_checkpoint(model).image_settings() == by_name


@pytest.mark.parametrize(
    ("change", "metadata", "repository"),
    [
        ({}, {}, "stabilityai/stable-diffusion-xl-base-1.0"),
        ({}, {"modelspec.architecture": "stable-diffusion-xl-turbo-v1"}, "stabilityai/sdxl-turbo"),
        (
            {"model.diffusion_model.input_blocks.0.0.weight": torch.zeros(32, 9, 3, 3)},
            {},
            "diffusers/stable-diffusion-xl-1.0-inpainting-0.1",
        ),
    ],
    ids=["base", "turbo", "inpainting"],
)
def test_a_single_file_fetches_its_configs_alone_and_once(
    fake_hub, tmp_path, change, metadata, repository
):
    local, requests = fake_hub
    tensors = single_files.checkpoint(DEMO) | change
    file = single_files.write(tmp_path / "mine.safetensors", tensors, **metadata)
    assert open_checkpoint(file, BuildSettings(model_config=DEMO)).name == "mine"
    assert not requests
    for _ in range(2):
        checkpoint = open_checkpoint(file)
    assert (checkpoint.image_settings().width, checkpoint.inpaints) == (1024, bool(change))
    assert requests == [repository]
    assert all(name.endswith((".json", ".txt")) for name in listing(local))


def test_only_the_vae_is_fetched_of_a_whole_pipeline(fake_hub):
    local, requests = fake_hub
    for _ in range(2):
        vae = open_checkpoint("demo", BuildSettings(vae="some/pipeline")).parts["vae"]
    assert requests == ["some/pipeline"]
    assert [*local.glob("*/*.safetensors")] == vae.weight_files
    with pytest.raises(BytefusionError, match="base model, which --refiner does not take"):
        open_checkpoint("demo", BuildSettings(refiner="some/pipeline"))
    assert not (local / "unet").exists()


def test_a_controlnet_is_fetched_in_fp16_and_once(fake_hub, model, companion):
    local, requests = fake_hub
    shutil.rmtree(model)
    (weights,) = shutil.copytree(companion("controlnet"), model).glob("*.safetensors")
    half = shutil.copy(weights, weights.with_suffix(".fp16.safetensors"))
    for _ in range(2):
        part = open_checkpoint("demo", BuildSettings(controlnet="some/net")).parts["controlnet"]
    assert requests == ["some/net"]
    assert listing(local) == {path.name for path in part.files} == {"config.json", half.name}
