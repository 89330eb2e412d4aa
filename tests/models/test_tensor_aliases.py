"""Checkpoints whose tensors have other tools' names, or whose unused layers are missing."""

import re

import pytest
import torch
from hypothesis import given, strategies

import single_files
from adapters import kohya, pairs
from bytefusion import BytefusionError, Pipeline
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.components import components_of
from bytefusion.models.modules import skeleton
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.stored import Stored
from bytefusion.models.tensor_names import WRAPPER_ATTRIBUTES, normalize_checkpoint_key
from bytefusion.settings import BuildSettings
from oracle import PROMPT, assert_alike, stock_images
from single_files import write

CLIP_L = "conditioner.embedders.0.transformer."
CLIP_G = "conditioner.embedders.1.model."
PROJECTION = f"{CLIP_G}text_projection"


@pytest.fixture(scope="module")
def tensors():
    return single_files.checkpoint(DEMO)


def open_single_file(directory, tensors):
    copies = {key: value.clone() for key, value in tensors.items()}
    path = write(directory / "checkpoint.safetensors", copies)
    return open_checkpoint(path, BuildSettings(model_config=DEMO))


def assert_has_demo_tensors(checkpoint):
    demo = open_checkpoint("demo")
    for network in ("text_encoder", "text_encoder_2", "unet", "vae"):
        actual, expected = Stored(checkpoint.parts[network]), Stored(demo.parts[network])
        assert actual.shapes == expected.shapes
        names = list(expected.shapes)
        assert all(map(torch.equal, actual.mapped(names), expected.mapped(names))), network


def rename_keys(tensors, replacements):
    renamed = {}
    for key, value in tensors.items():
        for pattern, replacement in replacements.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    assert renamed.keys() != tensors.keys()
    return renamed


def use_linear_projection(tensors):
    others = {key: value for key, value in tensors.items() if key != PROJECTION}
    return others | {f"{PROJECTION}.weight": tensors[PROJECTION].T}


def use_transformers_names(tensors):
    others = {key: value for key, value in tensors.items() if not key.startswith(CLIP_G)}
    clip_g = single_files.read(DEMO / "text_encoder_2")[0]
    others |= {f"text_encoders.clip_g.transformer.{name}": x for name, x in clip_g.items()}
    return rename_keys(
        others, {CLIP_L: "text_encoders.clip_l.transformer.", r"^first_stage_model": "vae"}
    )


def use_diffusers_vae_names(tensors):
    others = {key: x for key, x in tensors.items() if not key.startswith("first_stage_model.")}
    return others | {f"vae.{name}": x for name, x in single_files.read(DEMO / "vae")[0].items()}


def use_unconverted_names(tensors):
    replacements = {
        r"(encoder\.mid\.attn_1)\.([qkv])\.": r"\1.to_\2.",
        r"(encoder\.mid\.attn_1)\.proj_out": r"\1.to_out.0",
        r"(decoder\.mid\.attn_1)\.q\.": r"\1.query.",
        r"(decoder\.mid\.attn_1)\.proj_out": r"\1.proj_attn",
        r"attn_1\.norm": "attn_1.group_norm",
        r"transformer\.text_model\.": "transformer.",
    }
    return rename_keys(tensors, replacements)


def use_wrapper_prefixes(tensors):
    replacements = {
        r"^model\.diffusion_model\.": "model.diffusion_model._orig_mod.",
        r"(embedders\.\d|token_embedding)\.": r"\1.wrapped.",
        r"^": "state_dict.module.model.",
    }
    return rename_keys(tensors, replacements)


@pytest.mark.parametrize("keeps_original_keys", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        use_linear_projection,
        use_transformers_names,
        use_diffusers_vae_names,
        use_unconverted_names,
        use_wrapper_prefixes,
    ],
)
def test_aliases_are_read_alone_and_beside_the_original_keys(
    tensors, tmp_path, caplog, convert, keeps_original_keys
):
    original_tensors = tensors if keeps_original_keys else {}
    assert_has_demo_tensors(open_single_file(tmp_path, convert(tensors) | original_tensors))
    assert not caplog.text


@pytest.mark.parametrize("alias", [f"{PROJECTION}.weight", f"module.{PROJECTION}"])
def test_conflicting_alias_is_reported_and_the_original_key_is_read(
    tensors, tmp_path, caplog, alias
):
    assert_has_demo_tensors(open_single_file(tmp_path, tensors | {alias: tensors[PROJECTION] * 2}))
    assert f"both {PROJECTION} and {alias}, with different values" in caplog.text


@given(data=strategies.data())
def test_wrapper_attributes_at_any_depth_do_not_change_a_key(tensors, data):
    key = data.draw(strategies.sampled_from(sorted(tensors)))
    segments = key.split(".")
    for wrapper in data.draw(strategies.lists(strategies.sampled_from(WRAPPER_ATTRIBUTES))):
        segments.insert(data.draw(strategies.integers(0, len(segments) - 1)), wrapper)
    assert normalize_checkpoint_key(".".join(segments)) == key


def test_directory_with_wrapper_prefixes_is_read(model):
    for path in list(model.glob("*/*.safetensors")):
        state = single_files.read(path.parent)[0]
        write(path, {f"module._orig_mod.{name}": x.clone() for name, x in state.items()})
    assert_has_demo_tensors(open_checkpoint(model))


def remove_clip_l_layers(tensors, layer_index):
    pattern = re.compile(
        rf"{CLIP_L}text_model\.(encoder\.layers\.{layer_index}|final_layer_norm)\."
    )
    remaining = {key: value for key, value in tensors.items() if not pattern.match(key)}
    assert len(remaining) == len(tensors) - 18
    return remaining


def test_missing_unused_clip_l_layers_give_the_same_image(tensors, tmp_path):
    last_index = open_checkpoint("demo").configs["text_encoder"]["num_hidden_layers"] - 1
    path = write(tmp_path / "pruned.safetensors", remove_clip_l_layers(tensors, last_index))
    unused_layers = pairs("text_encoder", rf"layers\.{last_index}\.")
    lora = write(tmp_path / "lora.safetensors", kohya("text_encoder", unused_layers))
    options = {"model_config": DEMO, "loras": lora, "precision": "fp32", "device": "cpu"}
    images = Pipeline.load(path, backend="torch", **options)(PROMPT, steps=3).images
    assert_alike(images, stock_images(steps=3), 50)


def test_missing_used_clip_l_layer_is_rejected(tensors, tmp_path):
    checkpoint = open_single_file(tmp_path, remove_clip_l_layers(tensors, 0))
    with pytest.raises(BytefusionError, match=r"encoder\.layers\.0\..* is missing"):
        skeleton(components_of(checkpoint)["text_encoder"])
