"""The names that different tools give to one tensor of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from bytefusion.groups import grouped

# Each network's prefix in a whole checkpoint. In a file of its own, it may have no prefix.
PREFIXES = {
    "unet": "model.diffusion_model.",
    "text_encoder": "conditioner.embedders.0.transformer.",
    "text_encoder_2": "conditioner.embedders.1.model.",
    "refiner_text_encoder": "conditioner.embedders.0.model.",
    "vae": "first_stage_model.",
    "controlnet": "control_model.",
}
GUIDANCE_PROJECTION = "time_embedding.cond_proj.weight"
# The attributes under which wrappers hold a module. No SDXL layer has one of these names.
WRAPPER_ATTRIBUTES = (
    "_checkpoint_wrapped_module",  # activation checkpointing
    "_forward_module",  # Lightning
    "_fsdp_wrapped_module",
    "_orig_mod",  # torch.compile
    "module",  # DistributedDataParallel and DeepSpeed
    "wrapped",  # WebUI's text encoders and token embeddings
)

_OLD_VAE_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_CHECKPOINT_ROOTS = (
    r"model\.diffusion_model\.|first_stage_model\.|conditioner\.|control_model\."
    r"|model_ema\.|v_pred$|ztsnr$|edm_"
)
# Applied in order, to a key without wrapper attributes.
_CHECKPOINT_ALIASES = {
    re.compile(r"^state_dict\."): "",
    re.compile(rf"^model\.(?={_CHECKPOINT_ROOTS})"): "",
    re.compile(r"^vae\."): PREFIXES["vae"],
    re.compile(r"^text_encoders\.clip_l\.transformer\."): PREFIXES["text_encoder"],
    re.compile(r"^text_encoders\.clip_g\."): PREFIXES["text_encoder_2"],
    # Converters that predate diffusers' names for the VAE's attention leave them unconverted.
    re.compile(r"(?<=mid\.attn_1\.)to_(?=[qkv]\.)"): "",
    re.compile(r"(?<=mid\.attn_1\.)to_out\.0"): "proj_out",
    re.compile(r"(?<=mid\.attn_1\.)group_norm"): "norm",
    re.compile(r"time_embed\.(0\.)?cond_proj\.weight$"): GUIDANCE_PROJECTION,
}
_LDM_TOP_LEVEL_MODULES = {
    "conv_in": "input_blocks.0.0",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "time_embedding.cond_proj": "time_embed.cond_proj",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_LDM_RESNET_LAYERS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_UNET_BLOCK_MODULE = re.compile(r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(\w+)\.(\d+)\.(.+)")


def normalize_tensor_name(name: str) -> str:
    """Return the name that current diffusers and transformers give to a network's tensor."""
    segments = [segment for segment in name.split(".") if segment not in WRAPPER_ATTRIBUTES]
    name = ".".join(_OLD_VAE_NAMES.get(segment, segment) for segment in segments)
    # transformers 5 dropped this prefix from CLIPTextModel; published checkpoints have it.
    return name.removeprefix("text_model.")


def normalize_checkpoint_key(key: str) -> str:
    """Return the key that Stability AI's checkpoints use for the tensor stored under `key`."""
    key = normalize_tensor_name(key)
    for pattern, replacement in _CHECKPOINT_ALIASES.items():
        key = pattern.sub(replacement, key)
    return key


def group_aliases(keys: Iterable[str], normalize: Callable[[str], str]) -> dict[str, list[str]]:
    """Return `keys` by normalized name. The first key of each list is the one to read."""
    return {
        name: sorted(aliases, key=lambda key: (key != name, len(key), key))
        for name, aliases in grouped(keys, normalize).items()
    }


def get_unused_prefixes(network: str, config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the name prefixes of the layers of `network` that cannot affect an SDXL image."""
    if network != "text_encoder":
        return ()
    # SDXL reads CLIP-L's penultimate hidden state, and not its pooled output.
    last_layer_index = config.get("num_hidden_layers", 12) - 1
    return f"encoder.layers.{last_layer_index}.", "final_layer_norm.", "text_projection."


def map_ldm_modules(tensor_names: Collection[str]) -> dict[str, str]:
    """Return the LDM name of each UNet module among `tensor_names`, by its diffusers name."""
    modules = {name.rpartition(".")[0] for name in tensor_names}
    resnet_count = sum(
        bool(re.fullmatch(r"down_blocks\.0\.resnets\.\d+\.conv1", m)) for m in modules
    )
    # LDM numbers all blocks of one direction in sequence: each level's ResNets, then one more.
    level_stride = resnet_count + 1
    ldm_names = {m: _LDM_TOP_LEVEL_MODULES[m] for m in modules & _LDM_TOP_LEVEL_MODULES.keys()}
    for match in filter(None, map(_UNET_BLOCK_MODULE.fullmatch, modules)):
        direction, level, block_type, index, layer = match.groups()
        first_index = level_stride * int(level or 0)
        position = int(block_type == "attentions")
        if block_type == "resnets":
            layer = _LDM_RESNET_LAYERS.get(layer, layer)
        if block_type == "downsamplers":
            block = f"input_blocks.{first_index + level_stride}.0"
            layer = "op"
        elif block_type == "upsamplers":
            position = 2 if f"up_blocks.{level}.attentions.0.norm" in modules else 1
            block = f"output_blocks.{first_index + resnet_count}.{position}"
        elif direction == "down":
            block = f"input_blocks.{first_index + int(index) + 1}.{position}"
        elif direction == "up":
            block = f"output_blocks.{first_index + int(index)}.{position}"
        else:
            block = f"middle_block.{2 * int(index) + position}"
        ldm_names[match[0]] = f"{block}.{layer}"
    return ldm_names
