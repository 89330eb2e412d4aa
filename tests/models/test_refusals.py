"""Wrong files and folders are refused when they are opened, with what they seem to be."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import single_files
from bytefusion import BytefusionError
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.opening import open_checkpoint
from bytefusion.settings import BuildSettings
from companions import demo_unet
from single_files import write

UNET = "model.diffusion_model."
READER = "input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight"
FIRST, SIZES = {f"{UNET}input_blocks.0.0.weight": (1, 4)}, {f"{UNET}label_emb.0.0.weight": (1,)}
BASE = FIRST | SIZES | {"conditioner.embedders.1.model.ln_final.bias": (1,)}
HINT = {"control_model.input_hint_block.0.weight": (1,)}
SD15 = FIRST | {UNET + READER: (1, 768)}


def refusal(option, place, **options):
    options = {"model": "demo", option: place} | options
    with pytest.raises(BytefusionError) as caught:
        open_checkpoint(options.pop("model"), BuildSettings(**options))
    return str(caught.value)


@pytest.mark.parametrize(
    ("option", "shapes", "words"),
    [
        ("model", SD15, "Stable Diffusion 1.5, which --model"),
        ("model", FIRST | {UNET + READER: (1, 1024)}, "be Stable Diffusion 2"),
        ("model", {f"{UNET}joint_blocks.0.x_block.attn.qkv.bias": (1,)}, "Stable Diffusion 3"),
        ("model", {"double_blocks.0.img_attn.qkv.bias": (1,)}, "FLUX"),
        ("model", {"lora_unet_mid_block.lora_down.weight": (1,)}, "to --lora"),
        ("model", {"lora_unet_mid_block.oft_blocks": (1,)}, "to --lora"),
        ("model", BASE | {f"{UNET}out.2.input_quantizer._amax": (1,)}, "holds ModelOpt's"),
        ("model", HINT | {"control_model.label_emb.0.0.weight": (1,)}, "to --controlnet"),
        ("model", {"decoder.conv_in.weight": (1, 4, 3, 3)}, "to --vae"),
        ("model", FIRST | SIZES | {"conditioner.embedders.0.model.x": (1,)}, "to --refiner"),
        ("model", FIRST | SIZES, "a UNet alone"),
        ("model", {"wte": (1,)}, "its first tensor is wte"),
        ("model", BASE | {f"{UNET}scaled_fp8": (1,)}, "already quantized"),
        ("refiner", BASE, "to --model"),
        ("vae", SD15, "Stable Diffusion 1.5, which --vae"),
        ("vae", {"decoder.conv_in.weight": (1, 16, 3, 3)}, "16 latent channels"),
        ("controlnet", HINT | {READER: (1, 768)}, "ControlNet for Stable Diffusion 1.5"),
        ("controlnet", HINT | {"task_embedding": (1,)}, "ControlNet-Union"),
        ("controlnet", {"adapter.body.0.resnets.0.block1.bias": (1,)}, "T2I-Adapter"),
        ("controlnet", HINT | {"lora_controlnet": (0,)}, "Control-LoRA"),
        ("controlnet", HINT | {"control_model.label_emb.0.0.weight": (1,)}, "not a whole"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(tmp_path, option, shapes, words):
    path = write(tmp_path / "a.safetensors", {key: torch.zeros(s) for key, s in shapes.items()})
    assert words in refusal(option, path)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.gguf", b"GGUF\3\0\0\0" + bytes(99), "GGUF"),
        ("a.safetensors", b"\n<!DOCTYPE html><html>", "web page"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.safetensors", b'\x80\2\0\0\0\0\0\0{"cut', "not a whole safetensors"),
        ("a.safetensors", b"", "not a whole safetensors"),
        ("a.bin", b"\x80\2}q\0.", "is a pickle"),
        ("a.onnx", b"\x08\x0a\x12\x07pytorch", "is an ONNX graph"),
        ("a.plan", b"ftrt" + bytes(99), "is a TensorRT engine"),
        ("owner/a.onnx", None, "There is no file"),
        ("owner/a.safetensors", None, "There is no file"),
    ],
    ids=str,
)
def test_what_is_not_safetensors(tmp_path, monkeypatch, name, content, words):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        Path(name).write_bytes(content)
    for option in ("model", "vae", "refiner", "controlnet"):
        assert words in refusal(option, name)


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors"])
def test_a_pickle_is_not_opened_and_its_conversion_works(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    torch.save({"state_dict": {"x": torch.ones(2, 3).T}, "epoch": 1}, name)
    with monkeypatch.context() as patch:
        patch.delattr("torch.load")
        code = refusal("model", name).partition("\n")[2]
    exec(textwrap.dedent(code), {})
    assert load_file("converted.safetensors")["x"].shape == (3, 2)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("ztsnr", "without v_pred"),
        ("edm_mean", "EDM model"),
        ("edm_vpred.sigma_max", "CosXL"),
        (f"{UNET}adapter.weight", "adapter.weight, which has no place"),
    ],
)
def test_a_checkpoint_that_cannot_be_followed(model, edit_json, extra, words):
    edit_json(model / "scheduler/scheduler_config.json", prediction_type="epsilon")
    path = write(model / "a.safetensors", single_files.checkpoint(DEMO), extra)
    assert words in refusal("model", path, model_config=model)


def test_another_models_configs_a_cut_file_and_a_wrong_ending(model, edit_json, companion):
    path = write(model / "a.safetensors", single_files.checkpoint(DEMO))
    assert "refiner, which --model-config" in refusal(
        "model", path, model_config=companion("refiner")
    )
    edit_json(model / "unet/config.json", block_out_channels=[320, 640, 1280])
    assert "is 32 wide" in refusal("model", path, model_config=model)
    assert "Rename it" in refusal("model", shutil.copy(path, model / "a.sft"))
    path.write_bytes(path.read_bytes()[:-9])
    assert "not a whole safetensors" in refusal("model", path)


@pytest.mark.parametrize(
    ("option", "file", "keys", "words"),
    [
        ("model", "model_index.json", {"_class_name": "StableDiffusionPipeline"}, "Diffusion 1.5"),
        ("model", "model_index.json", {"_class_name": "FluxPipeline"}, "FLUX"),
        ("model", "model_index.json", {"text_encoder": [None, None]}, "to --refiner"),
        ("vae", "vae/config.json", {"scaling_factor": 0.18215}, "for Stable Diffusion 1.5"),
        ("vae", "vae/config.json", {"block_out_channels": [16, 16]}, "reduces a picture 2 times"),
        ("refiner", "unet/config.json", {"cross_attention_dim": 96}, "text encoder gives 64"),
        (
            "model",
            "unet/config.json",
            {"quantization_config": {"quant_method": "modelopt"}},
            "already quantized (its unet/config.json has a quantization_config for modelopt)",
        ),
        ("refiner", "unet/config.json", {"time_cond_proj_dim": 256}, "a refiner None"),
        ("refiner", "unet/config.json", {"act_fn": "mish"}, "act_fn"),
        ("refiner", "text_encoder_2/config.json", {"projection_dim": None}, "no projection_dim"),
        ("controlnet", "config.json", {"addition_embed_type": None}, "for Stable Diffusion"),
        ("controlnet", "config.json", {"num_control_type": 6}, "Union"),
        *(
            ("controlnet", "config.json", {key: value}, key)
            for key, value in {
                "controlnet_conditioning_channel_order": "bgr",
                "conditioning_channels": 4,
                "global_pool_conditions": True,
                "conditioning_embedding_out_channels": [8, 16],
                "block_out_channels": [32, 64],
                "layers_per_block": 1,
                "freq_shift": 1,
                "cross_attention_dim": 64,
                "addition_time_embed_dim": None,
            }.items()
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_folder_is_named(companion, tmp_path, edit_json, option, file, keys, words):
    folder = shutil.copytree(
        DEMO if option in ("model", "vae") else companion(option), tmp_path / "f"
    )
    edit_json(folder / file, **keys)
    assert words in refusal(option, folder)


def test_modelopt_directory_is_named_with_and_without_its_state_file(model):
    import modelopt.torch.opt as mto
    import modelopt.torch.quantization as mtq

    unet = demo_unet()
    mtq.quantize(unet.conv_in, mtq.INT8_DEFAULT_CFG, lambda layer: layer(torch.ones(1, 4, 8, 8)))
    unet.save_pretrained(model / "unet")
    state_path = model / "unet/modelopt_state.pth"
    torch.save(mto.modelopt_state(unet.conv_in), state_path)
    assert "quantized (it has ModelOpt's unet/modelopt_state.pth)" in refusal("model", model)
    state_path.unlink()
    assert "quantized (it holds ModelOpt's conv_in.input_quantizer._amax)" in refusal(
        "model", model
    )


def test_onnx_export_directory_is_named(model):
    for path in list(model.glob("*/*.safetensors")):
        path.rename(path.with_name("model.onnx"))
    assert "text_encoder/model.onnx is an ONNX graph" in refusal("model", model)
    (model / "unet/config.json").unlink()
    assert "model.onnx is an ONNX graph" in refusal("model", model / "unet")
    assert "model.onnx is an ONNX graph" in refusal("controlnet", model / "unet")


def test_a_vae_file_keeps_the_models_scale_and_says_so(model, edit_json, caplog):
    own = json.loads((model / "vae/config.json").read_text())["scaling_factor"]
    edit_json(model / "vae/config.json", scaling_factor=0.18215)
    settings = BuildSettings(vae=next(model.glob("vae/*.safetensors")))
    assert open_checkpoint("demo", settings).configs["vae"]["scaling_factor"] == own
    assert "is not used. It has scaling_factor = 0.18215" in caplog.text
