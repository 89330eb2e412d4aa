"""What a file or a folder seems to be, so that a wrong one is refused by name."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from bytefusion.errors import BytefusionError
from bytefusion.models.files import CONFIG, INDEX, read_json
from bytefusion.models.header import Header
from bytefusion.models.lora_keys import LORA_KEY_PATTERN
from bytefusion.models.tensor_names import PREFIXES

OLDER = {768: "Stable Diffusion 1.5", 1024: "Stable Diffusion 2"}  # by the prompt's width


@dataclass(frozen=True)
class Kind:
    what: str
    fix: str = "Only SDXL and what was made for it can run."


BASE = Kind("an SDXL base model", "Give it to --model.")
REFINER = Kind("an SDXL refiner", "Give it to --refiner.")
VAE = Kind("a VAE", "Give it to --vae.")
CONTROLNET = Kind("a ControlNet", "Give it to --controlnet.")
_UNET = Kind("a UNet alone", "Give --model a whole checkpoint, with its text encoders.")
_ONLY_PLAIN = "Of these, only a plain SDXL ControlNet runs, with --controlnet."
_UNION = Kind("a ControlNet-Union", _ONLY_PLAIN)
_ADAPTER = Kind("a T2I-Adapter", _ONLY_PLAIN)
_FLUX, _SD3 = Kind("FLUX"), Kind("Stable Diffusion 3")
# The first pattern that one of a file's keys matches says what it is.
_BY_KEY = {
    r"^lora_controlnet$": Kind("a Control-LoRA", _ONLY_PLAIN),
    r"^lllite_": Kind("a ControlNet-LLLite", _ONLY_PLAIN),
    LORA_KEY_PATTERN: Kind("a LoRA", "Give it to --lora."),
    r"^(adapter\.)?body\.\d": _ADAPTER,
    r"(^|\.)(task_embedding$|control_add_embedding\.)": _UNION,
    r"^(image_proj|ip_adapter)\.": Kind("an IP-Adapter", "Those are not supported."),
    r"^(clip_g|emb_params)$": Kind("a textual inversion", "Those are not supported."),
    r"(^|\.)(double_blocks|single_transformer_blocks)\.0\.": _FLUX,
    r"(^|\.)joint_blocks\.0\.|^pos_embed\.proj\.": _SD3,
}
_BY_CLASS = {
    "AutoencoderKL": VAE,
    "ControlNetUnionModel": _UNION,
    "T2IAdapter": _ADAPTER,
    "UNet2DConditionModel": _UNET,
}


def require_kind(name: str, kind: Kind | None, option: str, taken: Collection[Kind]) -> None:
    if kind is not None and kind not in taken:
        raise BytefusionError(
            f"{name} seems to be {kind.what}, which {option} does not take. {kind.fix}"
        )


def kind_of_file(header: Header) -> Kind:
    keys = "\n".join(header.shapes)

    def has(pattern: str) -> bool:
        return bool(re.search(pattern, keys, re.MULTILINE))

    if header.holds(PREFIXES["unet"] + "label_emb.0.0.") and not has(r"\.lora_(down|A)\."):
        if header.holds(PREFIXES["text_encoder_2"]):
            return BASE
        if header.holds(PREFIXES["refiner_text_encoder"]):
            return REFINER
    if kind := next((kind for pattern, kind in _BY_KEY.items() if has(pattern)), None):
        return kind
    sized = has(r"(^|\.)(label_emb\.0\.0|add_embedding\.linear_1)\.weight$")
    readers = (shape for key, shape in header.shapes.items() if key.endswith("attn2.to_k.weight"))
    older = _older(next(readers, (0,))[-1])
    if has(r"(^|\.)(input_hint_block\.0|controlnet_cond_embedding\.conv_in)\.weight$"):
        return CONTROLNET if sized else Kind(f"a ControlNet for {older}")
    if has(r"(^|\.)input_blocks\.0\.0\.weight$|^time_embedding\.linear_1\.weight$"):
        return _UNET if sized and not header.holds("cond_stage_model.") else Kind(older)
    for prefix in ("", PREFIXES["vae"]):
        if len(shape := header.shapes.get(f"{prefix}decoder.conv_in.weight", ())) == 4:
            return VAE if shape[1] == 4 else Kind(f"a VAE with {shape[1]} latent channels")
    if has(r"token_embedding\.weight$"):
        return Kind("a text encoder", _UNET.fix)
    first = next(iter(header.shapes), None)
    return Kind(f"no part of SDXL (its first tensor is {first})" if first else "empty")


def kind_of_folder(root: Path) -> Kind | None:
    """None if it has no config that tells."""
    if (root / INDEX).is_file():
        index = read_json(root / INDEX)
        name = str(index.get("_class_name", "XL"))
        if "XL" in name:
            return REFINER if index.get("text_encoder") == [None, None] else BASE
        if name.startswith(("Flux", "StableDiffusion3")):
            return _FLUX if name.startswith("Flux") else _SD3
        if not name.startswith("StableDiffusion"):
            return Kind(f"a {name}")
        unet = root / "unet" / CONFIG
        return Kind(_older(read_json(unet).get("cross_attention_dim") if unet.is_file() else None))
    config = read_json(root / CONFIG) if (root / CONFIG).is_file() else {}
    if "num_control_type" in config:
        return _UNION
    if (name := str(config.get("_class_name", ""))) != "ControlNetModel":
        return _BY_CLASS.get(name, Kind(f"diffusers' {name}")) if name else None
    if config.get("addition_embed_type") is None:
        return Kind(f"a ControlNet for {_older(config.get('cross_attention_dim'))}")
    return CONTROLNET


def _older(text_width: object) -> str:
    known = (name for width, name in OLDER.items() if width == text_width)
    return next(known, "Stable Diffusion 1.5 or 2")
