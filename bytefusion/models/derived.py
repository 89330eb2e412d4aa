"""The config of a refiner or a ControlNet that has none, from its tensors and the base UNet's."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]  # by diffusers' names

# What no shape shows.
_INHERITED = (
    "addition_embed_type",
    "addition_time_embed_dim",
    "cross_attention_dim",
    "flip_sin_to_cos",
    "freq_shift",
    "norm_eps",
    "norm_num_groups",
)
_HINT = "controlnet_cond_embedding"


def derived_config(shapes: Shapes, base: Mapping[str, Any]) -> dict[str, Any]:
    """Raises LookupError if a tensor that every such network has is missing."""

    def number(pattern: str) -> int:
        return next(index for index in count() if pattern.format(index) not in shapes)

    levels = range(number("down_blocks.{}.resnets.0.conv1.weight"))
    widths = [shapes[f"down_blocks.{level}.resnets.0.conv1.weight"][0] for level in levels]
    blocks = [*(f"down_blocks.{level}" for level in levels), "mid_block"]
    *attends, middle = (f"{block}.attentions.0.proj_in.weight" in shapes for block in blocks)
    depths = [
        number(block + ".attentions.0.transformer_blocks.{}.norm1.weight") for block in blocks
    ]
    types = ["CrossAttnDownBlock2D" if own else "DownBlock2D" for own in attends]
    config = {key: base[key] for key in _INHERITED if key in base} | {
        "in_channels": shapes["conv_in.weight"][1],
        "block_out_channels": widths,
        "layers_per_block": number("down_blocks.0.resnets.{}.conv1.weight"),
        "down_block_types": types,
        "mid_block_type": "UNetMidBlock2DCrossAttn" if middle else "UNetMidBlock2D",
        # The last level's depth is also the middle block's.
        "transformer_layers_per_block": [*depths[:-2], max(depths[-2:])],
        "attention_head_dim": _heads(widths, base),
        "projection_class_embeddings_input_dim": shapes["add_embedding.linear_1.weight"][1],
    }
    for name, shape in shapes.items():
        if name.endswith(".attn2.to_k.weight"):
            config["cross_attention_dim"] = shape[1]
        elif name.endswith(".proj_in.weight"):
            config["use_linear_projection"] = len(shape) == 2
    if (first := shapes.get(f"{_HINT}.conv_in.weight")) is None:
        return config | {"up_block_types": [own.replace("Down", "Up") for own in types[::-1]]}
    halvers = range(1, number(_HINT + ".blocks.{}.weight"), 2)
    later = [shapes[f"{_HINT}.blocks.{index}.weight"][0] for index in halvers]
    return config | {
        "conditioning_channels": first[1],
        "conditioning_embedding_out_channels": [first[0], *later],
    }


def _heads(widths: list[int], base: Mapping[str, Any]) -> Any:
    """The number of heads at each level, which diffusers calls their size."""
    heads = base.get("attention_head_dim", 8)
    if widths == base["block_out_channels"]:
        return heads
    size = base["block_out_channels"][-1] // (heads[-1] if isinstance(heads, list) else heads)
    return [max(width // size, 1) for width in widths]
