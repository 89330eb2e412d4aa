"""Single files with the original Stable Diffusion names, made from diffusers' folders."""

import json
import re

import torch
from diffusers.loaders.single_file_utils import DIFFUSERS_TO_LDM_MAPPING as TABLES
from safetensors.torch import load_file, save_file

_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_VAE_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out": "proj_out"}


def read(folder):
    (path,) = folder.glob("*.safetensors")
    return load_file(path), json.loads((folder / "config.json").read_text())


def denoiser(folder, prefix="model.diffusion_model."):
    """A UNet or a ControlNet."""
    state, config = read(folder)
    tables = TABLES["controlnet" if "controlnet_mid_block.bias" in state else "unet"]
    fixed, stride = tables["layers"] | tables["addition_embed_type"], config["layers_per_block"] + 1

    def renamed(name):
        if name in fixed:
            return fixed[name]
        if name.startswith("time_embedding.cond_proj"):  # it has no original name
            return name
        match name.replace("mid_block.", "mid_block.0.").split("."):
            case ["controlnet_down_blocks", index, end]:
                return f"zero_convs.{index}.0.{end}"
            case ["controlnet_mid_block", _, end]:
                return f"middle_block_out.0.{end}"
            case ["controlnet_cond_embedding", _, index, end]:
                return f"input_hint_block.{2 * int(index) + 2}.{end}"
            case [_, level, "downsamplers", _, _, end]:
                return f"input_blocks.{stride * (int(level) + 1)}.0.op.{end}"
            case [_, level, "upsamplers", _, _, end]:
                place = 1 + (f"up_blocks.{level}.attentions.0.norm.bias" in state)
                return f"output_blocks.{stride * (int(level) + 1) - 1}.{place}.conv.{end}"
            case [way, level, kind, index, layer, *rest]:
                attends, at = int(kind == "attentions"), stride * int(level) + int(index)
                block = {
                    "down_blocks": f"input_blocks.{at + 1}.{attends}",
                    "mid_block": f"middle_block.{2 * at + attends}",
                    "up_blocks": f"output_blocks.{at}.{attends}",
                }[way]
                return ".".join([block, _RESNET.get(layer, layer), *rest])

    return {prefix + renamed(name): value for name, value in state.items()}


def vae(folder, prefix="first_stage_model."):
    state, config = read(folder)
    last, tensors = len(config["block_out_channels"]) - 1, {}
    for name, value in state.items():
        match name.replace("conv_shortcut", "nin_shortcut").split("."):
            case [half, "mid_block", "attentions", _, layer, *_, end]:
                key = f"{half}.mid.attn_1.{_VAE_ATTENTION[layer]}.{end}"
                value = value[..., None, None] if value.ndim == 2 else value
            case [half, "mid_block", _, index, *rest]:
                key = ".".join([f"{half}.mid.block_{int(index) + 1}", *rest])
            case [half, "down_blocks" | "up_blocks", level, kind, index, *rest]:
                block = f"down.{level}" if half == "encoder" else f"up.{last - int(level)}"
                inner = f"block.{index}" if kind == "resnets" else kind.removesuffix("rs")
                key = ".".join([half, block, inner, *rest])
            case _:
                key = TABLES["vae"][name]
        tensors[prefix + key] = value
    return tensors


def open_clip(folder, prefix):
    state, tables = read(folder)[0], TABLES["openclip"]
    tensors = {"logit_scale": torch.tensor(4.6)}
    for name, value in state.items():
        if name in tables["layers"]:
            tensors[tables["layers"][name]] = value.T if "projection" in name else value
        elif not re.search(r"\.[kv]_proj\.", name):
            if ".q_proj." in name:
                value = torch.cat([state[name.replace("q_proj", f"{x}_proj")] for x in "qkv"])
            for new, old in (tables["transformer"] | {"q_proj.": "in_proj_"}).items():
                name = name.replace(new, old)
            tensors[f"transformer.{name}"] = value
    return {prefix + key: value for key, value in tensors.items()}


def checkpoint(folder):
    """A base model's tensors, or a refiner's."""
    tensors, base = denoiser(folder / "unet") | vae(folder / "vae"), folder / "text_encoder"
    if base.exists():
        for name, value in read(base)[0].items():
            name = name.removeprefix("text_model.")
            tensors[f"conditioner.embedders.0.transformer.text_model.{name}"] = value
    prefix = f"conditioner.embedders.{int(base.exists())}.model."
    return tensors | open_clip(folder / "text_encoder_2", prefix)


def write(path, tensors, *markers, **metadata):
    marks = {marker: torch.empty(0) for marker in markers}
    save_file({key: x.contiguous() for key, x in (tensors | marks).items()}, path, metadata or None)
    return path
