"""Plants outlier channels in a UNet's activations, without changing the function it computes."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from torch import nn

OUTLIER_FACTOR = 64  # a power of two, so that the reparameterization is exact
OUTLIER_STRIDE = 32  # one channel in this many is an outlier


def write_outlier_model(source_directory: Path, output_directory: Path) -> Path:
    """Copy a diffusers model, with outliers in the input of every transformer block's linears."""
    shutil.copytree(source_directory, output_directory)
    unet = UNet2DConditionModel.from_pretrained(source_directory / "unet", dtype=torch.float32)
    for block in unet.modules():
        if isinstance(block, BasicTransformerBlock):
            geglu, _, feed_forward_output = block.ff.net
            _scale_channels(block.norm1, [block.attn1.to_q, block.attn1.to_k, block.attn1.to_v])
            _scale_channels(block.norm2, [block.attn2.to_q])
            _scale_channels(block.norm3, [geglu.proj])
            _scale_channels(block.attn1.to_v, [block.attn1.to_out[0]])
            _scale_channels(block.attn2.to_v, [block.attn2.to_out[0]])
            _scale_channels(geglu.proj, [feed_forward_output])  # its first half is linear
    unet.save_pretrained(output_directory / "unet")
    return output_directory


@torch.no_grad()
def _scale_channels(producer: nn.Module, consumers: Sequence[nn.Linear]) -> None:
    """Multiply some outputs of `producer`, and divide the columns of `consumers` that read them."""
    channels = torch.arange(0, consumers[0].in_features, OUTLIER_STRIDE)
    for parameter in producer.parameters():
        parameter[channels] *= OUTLIER_FACTOR
    for consumer in consumers:
        consumer.weight[:, channels] /= OUTLIER_FACTOR
