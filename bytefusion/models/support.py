"""The configs that count as SDXL. Widths and depths are free; other features are refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bytefusion.errors import BytefusionError

_CLIP_SIZES = ("hidden_size", "max_position_embeddings")
_DENOISER_SIZES = (
    "block_out_channels",
    "cross_attention_dim",
    "addition_time_embed_dim",
    "projection_class_embeddings_input_dim",
)
_SIZES = {
    "text_encoder": _CLIP_SIZES,
    "text_encoder_2": (*_CLIP_SIZES, "projection_dim"),
    "unet": _DENOISER_SIZES,
    "controlnet": _DENOISER_SIZES,
    "vae": ("block_out_channels",),
}
_CLIP: dict[str, tuple[object, ...]] = {"hidden_act": ("quick_gelu", "gelu")}
# The allowed values of each key. An absent key takes its library's default, which is allowed.
_ALLOWED: dict[str, dict[str, tuple[object, ...]]] = {
    "text_encoder": _CLIP,
    "text_encoder_2": _CLIP,
    "unet": {
        "in_channels": (4, 9),
        "out_channels": (4,),
        "act_fn": ("silu",),
        "addition_embed_type": ("text_time",),
        "attention_type": ("default",),
        "center_input_sample": (False,),
        "class_embed_type": (None,),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "downsample_padding": (1,),
        "dual_cross_attention": (False,),
        "encoder_hid_dim": (None,),
        "mid_block_scale_factor": (1,),
        "mid_block_type": ("UNetMidBlock2DCrossAttn", "UNetMidBlock2D", None),
        "num_class_embeds": (None,),
        "only_cross_attention": (False,),
        "resnet_time_scale_shift": ("default",),
        "time_embedding_act_fn": (None,),
        "time_embedding_type": ("positional",),
        "timestep_post_act": (None,),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    },
    "vae": {
        "_class_name": ("AutoencoderKL",),
        "act_fn": ("silu",),
        "down_block_types": ("DownEncoderBlock2D",),
        "in_channels": (3,),
        "latent_channels": (4,),
        "out_channels": (3,),
        "up_block_types": ("UpDecoderBlock2D",),
        "use_post_quant_conv": (True,),
        "use_quant_conv": (True,),
    },
}
_ALLOWED["controlnet"] = _ALLOWED["unet"] | {
    "in_channels": (4,),
    "conditioning_channels": (3,),
    "controlnet_conditioning_channel_order": ("rgb",),
    "global_pool_conditions": (False,),
    "time_cond_proj_dim": (None,),
    "mid_block_type": ("UNetMidBlock2DCrossAttn", "UNetMidBlock2D"),
}
# What a ControlNet must share with its UNet, and a VAE with the one it replaces, with defaults.
_LIKE_THE_UNET = dict.fromkeys(_DENOISER_SIZES) | {
    "layers_per_block": 2,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
}
_LATENT_SCALE = {"scaling_factor": 0.18215, "latents_mean": None, "latents_std": None}

Config = Mapping[str, Any]


def require_supported(model: str, configs: Mapping[str, Config]) -> None:
    """A base model's configs or a refiner's, by diffusers' folders."""
    for folder, config in configs.items():
        _require_known(model, folder, config)
    if not isinstance(configs["scheduler"].get("_class_name"), str):
        raise BytefusionError(f"{model} is not SDXL: its scheduler config has no _class_name.")
    unet, encoders = configs["unet"], [configs[n] for n in configs if n.startswith("text_encoder")]
    guidance_size = unet.get("time_cond_proj_dim")
    is_valid_size = type(guidance_size) is int and guidance_size >= 4
    if guidance_size is not None and not (is_valid_size and "text_encoder" in configs):
        raise BytefusionError(
            f"{model} is not supported: its unet config has time_cond_proj_dim = "
            f"{guidance_size!r}. A base model has None or an integer from 4 up, and a refiner None."
        )
    width = sum(encoder["hidden_size"] for encoder in encoders)
    if (wanted := unet["cross_attention_dim"]) != width:
        givers = "two text encoders give" if len(encoders) > 1 else "text encoder gives"
        raise BytefusionError(
            f"{model}'s parts do not fit: its UNet reads text {wanted} wide, "
            f"and its {givers} {width}."
        )
    pooled, each = configs["text_encoder_2"]["projection_dim"], unet["addition_time_embed_dim"]
    if (added := unet["projection_class_embeddings_input_dim"]) - pooled not in (
        5 * each,
        6 * each,
    ):
        raise BytefusionError(
            f"{model}'s parts do not fit: its UNet has projection_class_embeddings_input_dim = "
            f"{added}, where the pooled text and the sizes give {pooled + 6 * each}."
        )


def require_controlnet(name: str, config: Config, unet: Config, vae: Config) -> None:
    _require_known(name, "controlnet", config)
    if difference := _difference(config, unet, _LIKE_THE_UNET):
        raise BytefusionError(
            f"{name} does not fit the UNet: it has {difference}. "
            "Use a ControlNet that was made for this model."
        )
    own = _reduction(config.get("conditioning_embedding_out_channels", (16, 32, 96, 256)) or ())
    if own != (wanted := _reduction(vae["block_out_channels"])):
        raise BytefusionError(
            f"{name} does not fit the VAE: its conditioning_embedding_out_channels reduce the "
            f"control image {own} times, and the VAE reduces it {wanted} times."
        )


def require_vae(name: str, config: Config, replaced: Config) -> None:
    _require_known(name, "vae", config)
    if difference := scale_difference(config, replaced):
        raise BytefusionError(
            f"{name} is a VAE for other latents: it has {difference}. Use this model's kind of "
            "VAE. If only its config is wrong, give --vae its .safetensors file."
        )
    own, wanted = (_reduction(vae["block_out_channels"]) for vae in (config, replaced))
    if own != wanted:
        raise BytefusionError(
            f"{name} reduces a picture {own} times, and the model's VAE {wanted} times. "
            "Use this model's kind of VAE."
        )


def scale_difference(vae: Config, replaced: Config) -> str | None:
    difference = _difference(vae, replaced, _LATENT_SCALE)
    usual = _LATENT_SCALE["scaling_factor"]
    if difference and vae.get("scaling_factor", usual) == usual:
        return f"{difference}, so it seems to be for Stable Diffusion 1.5 or 2"
    return difference


def _difference(config: Config, other: Config, defaults: Config) -> str | None:
    for key, default in defaults.items():
        if (own := config.get(key, default)) != (wanted := other.get(key, default)):
            return f"{key} = {own!r} where the model has {wanted!r}"
    return None


def _reduction(widths: Sequence[int]) -> int:
    return 1 << max(len(widths) - 1, 0)


def _require_known(model: str, kind: str, config: Config) -> None:
    for key in _SIZES.get(kind, ()):
        if (value := config.get(key)) is None:
            raise BytefusionError(f"{model} is not SDXL: its {kind} config has no {key}.")
        listed = key == "block_out_channels"
        sizes = value if isinstance(value, list) else [value]
        if isinstance(value, list) != listed or {*map(type, sizes)} != {int}:
            raise BytefusionError(
                f"{model} is not supported: its {kind} config has {key} = {value!r}, "
                f"where SDXL has {'a list of whole numbers' if listed else 'a whole number'}."
            )
    for key, allowed in _ALLOWED.get(kind, {}).items():
        value = config.get(key, allowed[0])
        if any(part not in allowed for part in (value if isinstance(value, list) else [value])):
            raise BytefusionError(
                f"{model} is not supported: its {kind} config has {key} = {value!r}, "
                f"where SDXL has {' or '.join(map(repr, allowed))}."
            )
