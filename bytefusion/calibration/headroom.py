"""Widens calibrated ranges for inputs that calibration did not see.

A layer that reads a norm's output has nearly the same range for every prompt. The other layers
have inputs that grow with the conditioning, and clipping them changes the image far more than a
larger quantization step does. Every rule here is invariant to rescaling an input channel against
its weights, so smoothing still removes outlier channels.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace

import torch

from bytefusion.calibration.levels import CONVOLUTION_LEVEL, level_of
from bytefusion.calibration.scales import get_channel_quantile
from bytefusion.calibration.statistics import AttentionRange, LayerStatistics, Statistics
from bytefusion.models.emphasis import HEAVIEST
from bytefusion.precision import Precision

_CROSS_ATTENTION_OUTPUT = re.compile(r"(.*\.attn2)\.to_out\.0")
# Range factors that cover prompt weights up to HEAVIEST.
_PROMPT_WEIGHT_HEADROOM = (
    (r"\.attn2\.to_[kv]$", HEAVIEST),  # float unless a recipe file quantizes them
    (r"\.proj_out$", 2.5),  # reads a transformer's residual stream, which cross-attention writes
    (r"samplers\.\d+\.conv$", 1.5),  # reads the UNet's residual stream
)
# Inputs with channels that only some prompts activate. With n distinct calibration prompts,
# their range factor is 1 + _UNSEEN_PROMPT_HEADROOM / sqrt(n).
_PROMPT_SPECIFIC_LAYERS = (".ff.net.2", ".attn1.to_out.0")
_UNSEEN_PROMPT_HEADROOM = 3.0
_FLOOR_QUANTILE = 0.9  # below 1, so that outlier channels do not set the floor
_FLOOR_FRACTION = 0.5
_FP8_HEADROOM = 2.0  # in every layer: FP8's relative error does not depend on its scale


def add_headroom(statistics: Statistics, precision: Precision) -> Statistics:
    """Return `statistics` with ranges that also hold for other prompts, weights and LoRAs.

    Statistics that were collected without prompts, such as a VAE's, only gain the zero padding.
    """
    statistics = _include_padding(statistics)
    prompt_count = len(set(statistics.source.get("prompts", ())))
    if prompt_count == 0:
        return statistics
    format_headroom = _FP8_HEADROOM if precision is Precision.FP8 else 1.0

    layers = {}
    for name, layer in statistics.layers.items():
        headroom = format_headroom
        if (layer_headroom := _get_layer_headroom(name, statistics, prompt_count)) is not None:
            layer = _apply_range_floor(layer)
            headroom *= layer_headroom
        layers[name] = _scale_range(layer, headroom)
    attentions = {
        name: _scale_attention_range(name, attention, format_headroom)
        for name, attention in statistics.attentions.items()
    }
    return replace(statistics, layers=layers, attentions=attentions)


def _include_padding(statistics: Statistics) -> Statistics:
    """A convolution's quantizer also reads its zero padding, which calibration does not observe."""
    layers = dict(statistics.layers)
    for name, layer in statistics.layers.items():
        if level_of(name) == CONVOLUTION_LEVEL:
            low, high = layer.bounds
            layers[name] = replace(layer, bounds=torch.stack([low.clamp(max=0), high.clamp(min=0)]))
    return replace(statistics, layers=layers)


def _get_layer_headroom(name: str, statistics: Statistics, prompt_count: int) -> float | None:
    """Return the range factor of layer `name`, or None if it reads a norm's output."""
    if name.endswith(_PROMPT_SPECIFIC_LAYERS):
        return 1 + _UNSEEN_PROMPT_HEADROOM / math.sqrt(prompt_count)
    if match := _CROSS_ATTENTION_OUTPUT.fullmatch(name):
        # The input is a convex combination of V's rows. A prompt weight scales its token's row,
        # and can move all of the softmax onto it.
        value_amax = statistics.attentions[match[1]].qkv_amax[2].item()
        input_amax = statistics.layers[name].bounds.abs().max().item()
        return HEAVIEST * value_amax / input_amax if input_amax > 0 else HEAVIEST
    for pattern, headroom in _PROMPT_WEIGHT_HEADROOM:
        if re.search(pattern, name):
            return headroom
    return None


def _apply_range_floor(layer: LayerStatistics) -> LayerStatistics:
    """Widen the channels that the calibration prompts barely activated."""
    signs = torch.tensor([[-1.0], [1.0]])
    magnitudes = layer.bounds * signs
    floor = _FLOOR_FRACTION * get_channel_quantile(magnitudes, layer.weight_amax, _FLOOR_QUANTILE)
    return replace(layer, bounds=magnitudes.maximum(floor) * signs)


def _scale_range(layer: LayerStatistics, factor: float) -> LayerStatistics:
    """Scale each bound's distance from the channel's mean, and so its margin, by `factor`."""
    run_bounds = replace(layer.run_bounds, variance=layer.run_bounds.variance * factor**2)
    bounds = layer.values.mean.lerp(layer.bounds, factor)
    return replace(layer, bounds=bounds, run_bounds=run_bounds)


def _scale_attention_range(name: str, attention: AttentionRange, factor: float) -> AttentionRange:
    """Scale the amax of Q, K and V. In cross-attention, K and V are linear in a prompt weight."""
    prompt_factor = HEAVIEST if name.endswith("attn2") else 1
    factors = factor * torch.tensor([1, prompt_factor, prompt_factor])
    return replace(attention, qkv_amax=attention.qkv_amax * factors)
