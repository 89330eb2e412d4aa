"""Maps the keys of a LoRA file to the layers of a model.

kohya's names replace dots with underscores, which cannot be reversed. So every module name, of the
file and of the model, is flattened in that way before they are compared.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from bytefusion.models.tensor_names import WRAPPER_ATTRIBUTES, map_ldm_modules

NETWORKS = ("unet", "text_encoder", "text_encoder_2")
PEFT_PREFIX = "base_model.model."

# The pattern of each role's key suffix. PEFT may insert an adapter name before ".weight".
_ROLE_SUFFIXES = {
    "down": r"[._]lora(?:_linear_layer)?[._]down\.weight|\.lora_A(?:(?:\.\w+)?\.weight)?",
    "up": r"[._]lora(?:_linear_layer)?[._]up\.weight|\.lora_B(?:(?:\.\w+)?\.weight)?",
    "mid": r"\.lora_mid\.weight",
    "magnitude": r"\.lora_magnitude_vector(?:\.\w+)?(?:\.weight)?",
    "diff": r"\.(?:diff|w_norm)",
    "bias_diff": r"\.(?:diff_b|b_norm)",
    **{role: rf"\.{role}\.weight" for role in ("a1", "a2", "b1", "b2", "bm")},
    **{
        role: rf"\.{role}"
        for role in (
            *("alpha", "dora_scale", "oft_blocks", "rescale", "on_input"),
            *("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
            *("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
        )
    },
}
_ROLE_SUFFIX = re.compile(
    "|".join(f"(?P<{role}>{pattern})$" for role, pattern in _ROLE_SUFFIXES.items())
)
# Matches a key that identifies a LoRA file. Other networks have parameters named alpha.
LORA_KEY_PATTERN = "|".join(
    f"(?:{pattern})$" for role, pattern in _ROLE_SUFFIXES.items() if role != "alpha"
)
# The patterns from here on apply to flattened names.
_IGNORED_SEGMENTS = (*WRAPPER_ATTRIBUTES, "base_model_model", "lycoris", "processor", "text_model")
_IGNORED_SEGMENT = re.compile(rf"(?<![^_])({'|'.join(_IGNORED_SEGMENTS)})_")
_NETWORK_PREFIXES = {
    "unet": re.compile(r"(lora_unet|unet|(model_)?diffusion_model)_"),
    "text_encoder_2": re.compile(
        r"(lora_te2|text_encoder_2|(text_encoders_)?clip_g(_transformer)?)_"
    ),
    "text_encoder": re.compile(
        r"(lora_te1?|text_encoder(_1)?|(text_encoders_)?clip_l(_transformer)?)_"
    ),
}
_CLIP_MODULES = ("embeddings_", "encoder_layers_", "final_layer_norm", "text_projection")
_BUNDLED_EMBEDDING = re.compile(r"bundle_emb\.(.+?)\.(string_to_param\.)?[^.]+")


@dataclass(frozen=True)
class LoraKey:
    """A parsed key of a LoRA file."""

    network: str | None  # None for a text encoder's layer if the key does not say which encoder
    module: str  # flattened
    role: str  # what the tensor is to its layer, such as "down" or "alpha"
    peft_module: str  # the module's name as PEFT's patterns match it


def parse_lora_key(key: str, file_keys: Collection[str]) -> LoraKey | None:
    """Return None if `key`, which is one of `file_keys`, has no known role."""
    if suffix := _ROLE_SUFFIX.search(key):
        stem = key[: suffix.start()]
        role = str(suffix.lastgroup)
    elif key.endswith(".weight") and f"{key.removesuffix('.weight')}.on_input" in file_keys:
        stem = key.removesuffix(".weight")
        role = "ia3"
    else:
        return None
    network, module = _split_network(_IGNORED_SEGMENT.sub("", flatten_name(stem)))
    # diffusers' attention processors had their own names for the projections.
    if network == "unet":
        module = re.sub(r"_to_out$", "_to_out_0", module)
    else:
        module = re.sub(r"_to_([qkv]|out)$", r"_\1_proj", module)
    return LoraKey(
        network, module, role, stem.removeprefix(f"{network}.").removeprefix(PEFT_PREFIX)
    )


def parse_embedding_name(key: str) -> str | None:
    """Return the trigger word of the bundled textual inversion that `key` belongs to, if any."""
    match = _BUNDLED_EMBEDDING.fullmatch(key)
    return match[1] if match else None


def flatten_name(name: str) -> str:
    return name.replace(".", "_")


def index_tensor_names(tensor_names: Collection[str]) -> dict[str, str]:
    """Return a network's `tensor_names` by each flattened name that a LoRA may use for them."""
    ldm_modules = map_ldm_modules(tensor_names)
    index = {}
    for name in tensor_names:
        index[flatten_name(name)] = name
        module, _, parameter = name.rpartition(".")
        if module in ldm_modules:
            index[flatten_name(f"{ldm_modules[module]}.{parameter}")] = name
    return index


def _split_network(name: str) -> tuple[str | None, str]:
    for network, prefix in _NETWORK_PREFIXES.items():
        if match := prefix.match(name):
            return network, name[match.end() :]
    return None if name.startswith(_CLIP_MODULES) else "unet", name
