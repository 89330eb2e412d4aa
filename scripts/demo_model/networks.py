"""The demo model's untrained parts: SDXL's layout, scaled down."""

from __future__ import annotations

import itertools
import re
from functools import partial

from diffusers import AutoencoderKL, EulerDiscreteScheduler, UNet2DConditionModel
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from demo_model.scenes import COLOURS, SHAPES, SIZES, TEMPLATES

FILLERS = sorted({"an", *re.findall(r"(?<![{\w])[a-z]+(?![}\w])", " ".join(TEMPLATES))})
WORDS = {"shapes": [*SHAPES], "colours": [*COLOURS], "sizes": [*SIZES], "others": FILLERS}


def vocabulary() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """A CLIP-style BPE vocabulary that spells any text and has one token per known word."""
    letters = sorted(ByteLevel.alphabet())
    tokens = letters + [letter + "</w>" for letter in letters]
    merges: list[tuple[str, str]] = []
    for word in (word for group in WORDS.values() for word in group):
        parts = [*word[:-1], word[-1] + "</w>"]
        while len(parts) > 1:
            pairs = list(itertools.pairwise(parts))
            if not any(pair in merges for pair in pairs):
                merges.append(pairs[0])
            at = pairs.index(next(merge for merge in merges if merge in pairs))
            parts[at : at + 2] = ["".join(pairs[at])]
    tokens += [*dict.fromkeys(map("".join, merges)), "<|startoftext|>", "<|endoftext|>"]
    return {token: index for index, token in enumerate(tokens)}, merges


def tokenizers() -> tuple[CLIPTokenizer, CLIPTokenizer]:
    vocab, merges = vocabulary()
    first, second = (
        CLIPTokenizer(vocab=vocab, merges=merges, pad_token=pad, model_max_length=77)
        for pad in ("<|endoftext|>", "!")
    )
    return first, second


def text_encoders() -> tuple[CLIPTextModel, CLIPTextModelWithProjection]:
    def config(width: int, activation: str) -> CLIPTextConfig:
        return CLIPTextConfig(
            vocab_size=len(vocabulary()[0]),
            hidden_size=width,
            intermediate_size=2 * width,
            projection_dim=width,
            num_hidden_layers=3,
            num_attention_heads=width // 32,
            hidden_act=activation,
            bos_token_id=0,
            pad_token_id=1,
            eos_token_id=2,
        )

    return CLIPTextModel(config(32, "quick_gelu")), CLIPTextModelWithProjection(config(64, "gelu"))


def vae() -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 16, 32, 64),
        layers_per_block=1,
        norm_num_groups=2,
        sample_size=128,
    )


def unet(**overrides: object) -> UNet2DConditionModel:
    create_unet = partial(
        UNet2DConditionModel,
        sample_size=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 64, 96),
        transformer_layers_per_block=(1, 1, 2),
        attention_head_dim=(1, 2, 3),  # diffusers' name for the head count; heads are 32 wide
        norm_num_groups=4,  # with few channels to a group, the norm erases flat colour
        cross_attention_dim=96,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=64 + 6 * 8,
    )
    return create_unet(**overrides)


def scheduler() -> EulerDiscreteScheduler:
    euler = EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        timestep_spacing="leading",
        steps_offset=1,
    )
    # As in SDXL's config, these are for the schedulers that users swap in.
    euler.register_to_config(clip_sample=False, set_alpha_to_one=False, skip_prk_steps=True)
    return euler
