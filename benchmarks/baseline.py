"""The peer in the quality benchmarks: ModelOpt's own presets, simulated on a level's layers."""

from __future__ import annotations

import contextlib
import copy
import io
import warnings
from collections.abc import Callable
from typing import Any

import modelopt.torch.quantization as mtq
from diffusers.models.attention_processor import Attention

from bytefusion.calibration.levels import level_of, matrix_layers
from bytefusion.calibration.recipe import PROMPT_READERS


def is_quantized(name: str, level: float) -> bool:
    """Return whether bytefusion's `level` includes the layer or attention `name`."""
    return (level_of(name) or 5) <= level and not name.endswith(PROMPT_READERS)


def simulate(unet: Any, precision: str, level: float, calibrate: Callable[[], object]) -> None:
    """Make `unet` compute as ModelOpt quantizes it. `calibrate` runs it on the calibration set."""
    int8 = precision == "int8"
    config = copy.deepcopy(mtq.INT8_SMOOTHQUANT_CFG if int8 else mtq.FP8_DEFAULT_CFG)
    # The presets leave proj_out in float, and level 3 includes it.
    config["quant_cfg"] = [r for r in config["quant_cfg"] if "proj_out" not in r["quantizer_name"]]
    if int8:  # it smooths linears alone; convolutions get a per-tensor maximum
        config["algorithm"] = {"method": "smoothquant", "alpha": 0.8}
    for name in matrix_layers(unet):
        if not is_quantized(name, level):
            config["quant_cfg"].append({"quantizer_name": f"{name}.*_quantizer", "enable": False})
    for name, module in unet.named_modules():
        if isinstance(module, Attention) and is_quantized(name, level):
            rule = {"quantizer_name": f"{name}.[qkv]_bmm_quantizer", "cfg": {"num_bits": (4, 3)}}
            config["quant_cfg"].append(rule)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        mtq.quantize(unet, config, lambda _: calibrate())
    for name, layer in matrix_layers(unet).items():
        assert layer.input_quantizer.is_enabled == is_quantized(name, level), name
