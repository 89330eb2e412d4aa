"""Collects statistics with NVIDIA ModelOpt while a model runs."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor

from bytefusion.calibration.levels import level_of, matrix_layers
from bytefusion.calibration.moments import Moments
from bytefusion.calibration.statistics import (
    AttentionRange,
    LayerStatistics,
    Sample,
    Statistics,
    sample_size,
)
from bytefusion.errors import BytefusionError


def _import_modelopt() -> Any:
    """Import ModelOpt's quantization package without its messages about unused features."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "No CUDA runtime is found" not in record.getMessage()

    # ModelOpt imports torch's extension builder, which calibration never calls.
    extension_log = logging.getLogger("torch.utils.cpp_extension")
    extension_log.addFilter(is_relevant)
    try:
        # In a thread, because ModelOpt 0.49 imports PuLP, which retains exceptions, and through
        # them every frame on the importing stack with the models that those frames reference.
        with warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
            warnings.simplefilter("ignore")  # about plug-ins for libraries that we do not use
            return pool.submit(import_module, "modelopt.torch.quantization").result()
    finally:
        extension_log.removeFilter(is_relevant)


mtq = _import_modelopt()


class _Recorder(mtq.calib.MaxCalibrator):  # type: ignore[misc, name-defined]
    """Takes the place of ModelOpt's calibrator, which keeps only the largest magnitude."""

    def start(self, runs: int, generator: torch.Generator) -> None:
        self._runs, self._generator, self._calls = runs, generator, 0

    def collect(self, x: Tensor) -> None:
        # Row i of the batch belongs to run i % runs, as guidance repeats the batch.
        x = x.movedim(1, -1) if x.ndim == 4 else x
        x = x.reshape(len(x) // self._runs, self._runs, -1, x.shape[-1]).float()
        lows, highs, values = x.amin((0, 2)), x.amax((0, 2)), Moments.of(x)
        keys, *places = torch.rand(4, sample_size(x.shape[-1]), generator=self._generator)
        rows = x[tuple((place * n).long() for place, n in zip(places, x.shape, strict=False))]
        sample = Sample(rows.to("cpu", torch.bfloat16), keys.clone())
        if self._calls:
            lows, highs = lows.minimum(self._lows), highs.maximum(self._highs)
            values, sample = self._values.merged(values), self._sample.merged(sample)
        self._lows: Tensor = lows
        self._highs: Tensor = highs
        self._values: Moments = values
        self._sample: Sample = sample
        self._calls += 1

    def statistics(self, layer: Any, weight_amax: Tensor) -> LayerStatistics:
        lows, highs = self._lows.cpu(), self._highs.cpu()
        values = Moments(self._values.count, self._values.mean.cpu(), self._values.variance.cpu())
        if not values.variance.isfinite().all():
            raise FloatingPointError("in a layer's input")
        variance, mean = torch.var_mean(torch.stack([lows, highs]), 1, correction=0)
        positions = values.count // (self._calls * self._runs)
        return LayerStatistics(
            torch.stack([lows.amin(0), highs.amax(0)]),
            Moments(self._runs, mean, variance),
            values,
            self._sample,
            weight_amax,
            torch.zeros_like(weight_amax),  # measured afterwards
            layer.weight.numel() * positions // getattr(layer, "stride", [1])[0] ** 2,
        )


_OBSERVERS = [
    {"quantizer_name": "*", "enable": False},
    {"quantizer_name": "*input_quantizer", "cfg": {"calibrator": (_Recorder, (), {})}},
    {"quantizer_name": "*[qkv]_bmm_quantizer", "cfg": {"axis": None}},
]


class Observer:
    """Puts ModelOpt's quantizers into `model`. They only record, so its outputs stay exact."""

    def __init__(self, model: Any, label: str, source: Mapping[str, Any]) -> None:
        self._model, self._label, self._source = model, label, source
        self._layers = matrix_layers(model)
        self._attentions = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, Attention) and level_of(name)
        }
        self._weight_amax = {n: _per_input_channel(m.weight) for n, m in self._layers.items()}
        with contextlib.redirect_stdout(io.StringIO()):  # ModelOpt prints its own tally
            mtq.quantize(model, {"quant_cfg": _OBSERVERS, "algorithm": None})
        watched = set(self._layers.values())
        for module in model.modules():
            if module not in watched and hasattr(module, "input_quantizer"):
                module.input_quantizer.disable()

    def watch(self, work: Callable[[], object], seeds: range) -> Statistics:
        """The statistics of `work`, which makes a run for each seed, all in one batch."""
        generator = torch.Generator().manual_seed(seeds.start)
        recorders = {n: m.input_quantizer._calibrator for n, m in self._layers.items()}
        for recorder in recorders.values():
            recorder.start(len(seeds), generator)
        try:
            mtq.calibrate(self._model, "max", forward_loop=lambda _: work())
            layers = {
                name: recorder.statistics(self._layers[name], self._weight_amax[name])
                for name, recorder in recorders.items()
            }
        except (AssertionError, FloatingPointError) as error:  # ModelOpt 0.49 asserts finite ranges
            raise BytefusionError(
                f"{self._label} met NaN or infinity during calibration ({error}). "
                "Check the checkpoint's weights."
            ) from error
        attentions = {
            name: AttentionRange(
                torch.cat([_amax(getattr(layer, f"{part}_bmm_quantizer")) for part in "qkv"]),
                layer.inner_dim // layer.heads,
                self._halvings(name),
            )
            for name, layer in self._attentions.items()
        }
        return Statistics(layers, attentions, self._source, len(seeds))

    def _halvings(self, name: str) -> int:
        side, index = name.split(".")[:2]
        deepest = len(self._model.down_blocks) - 1
        if side == "mid_block":
            return deepest
        return int(index) if side == "down_blocks" else deepest - int(index)


def _per_input_channel(weight: Tensor) -> Tensor:
    return weight.abs().amax(0).reshape(weight.shape[1], -1).amax(1).float().cpu()


def _amax(quantizer: Any) -> Tensor:
    amax: Tensor = quantizer.amax
    return amax.flatten().to("cpu", torch.float32, copy=True)
