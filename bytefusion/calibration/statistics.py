"""What calibration saw. One file serves every level, format, size and step count."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from bytefusion.calibration.moments import Moments
from bytefusion.errors import BytefusionError
from bytefusion.store import write_atomically

FORMAT = 1
FILE_NAME = "statistics.safetensors"


def sample_size(channels: int) -> int:
    """How many input rows are kept: more where they are short, and cost little."""
    return min(max(2**16 // channels, 64), 512)


@dataclass(frozen=True)
class Sample:
    """The rows that drew the lowest random keys, which is a fair sample however it was merged."""

    rows: Tensor  # (sample_size, channels)
    keys: Tensor

    def merged(self, other: Sample) -> Sample:
        keys = torch.cat([self.keys, other.keys])
        kept = keys.argsort(stable=True)[: sample_size(self.rows.shape[1])]
        return Sample(torch.cat([self.rows, other.rows])[kept], keys[kept])


@dataclass(frozen=True)
class LayerStatistics:
    """What a convolution or linear reads. Every tensor's last axis is its input channels."""

    bounds: Tensor  # (2, channels): the lowest and the highest value
    run_bounds: Moments  # of each run's own bounds
    values: Moments
    sample: Sample
    weight_amax: Tensor
    gain: Tensor  # the squared error in the result, for noise of variance 1 in this channel
    products: int  # multiplications for one image and step

    def merged(self, other: LayerStatistics) -> LayerStatistics:
        lows, highs = torch.stack([self.bounds, other.bounds], 1)
        return replace(
            self,
            bounds=torch.stack([lows.amin(0), highs.amax(0)]),
            run_bounds=self.run_bounds.merged(other.run_bounds),
            values=self.values.merged(other.values),
            sample=self.sample.merged(other.sample),
        )


@dataclass(frozen=True)
class AttentionRange:
    qkv_amax: Tensor  # shape (3,)
    head_size: int
    halvings: int  # how often the latent has been downsampled on its way here


@dataclass(frozen=True)
class Statistics:
    layers: Mapping[str, LayerStatistics]
    attentions: Mapping[str, AttentionRange]
    source: Mapping[str, Any]  # the weights and the runs that they come from
    runs: int

    def merged(self, other: Statistics) -> Statistics:
        layers = {name: seen.merged(other.layers[name]) for name, seen in self.layers.items()}
        attentions = {
            name: replace(seen, qkv_amax=seen.qkv_amax.maximum(other.attentions[name].qkv_amax))
            for name, seen in self.attentions.items()
        }
        return Statistics(layers, attentions, self.source, self.runs + other.runs)

    def with_gains(self, gains: Mapping[str, Tensor]) -> Statistics:
        layers = {name: replace(seen, gain=gains[name]) for name, seen in self.layers.items()}
        return replace(self, layers=layers)

    def save(self, path: Path) -> None:
        tensors = {f"{name}/qkv_amax": seen.qkv_amax for name, seen in self.attentions.items()}
        for name, layer in self.layers.items():
            parts = {
                "bounds": layer.bounds,
                "bounds_mean": layer.run_bounds.mean,
                "bounds_variance": layer.run_bounds.variance,
                "mean": layer.values.mean,
                "variance": layer.values.variance,
                "sample": layer.sample.rows,
                "sample_keys": layer.sample.keys,
                "weight_amax": layer.weight_amax,
                "gain": layer.gain,
            }
            tensors |= {f"{name}/{part}": value.contiguous() for part, value in parts.items()}
        header = {
            "format": FORMAT,
            "source": self.source,
            "runs": self.runs,
            "layers": {n: [seen.values.count, seen.products] for n, seen in self.layers.items()},
            "attentions": {n: [a.head_size, a.halvings] for n, a in self.attentions.items()},
        }
        write_atomically(path, save(tensors, {"bytefusion.statistics": json.dumps(header)}))

    @staticmethod
    def load(path: Path) -> Statistics:
        with _opened(path) as (file, header):
            layers = {
                name: _read_layer(file, name, header["runs"], *counts)
                for name, counts in dict(header["layers"]).items()
            }
            attentions = {
                name: AttentionRange(_read(file, name, "qkv_amax", signed=False), *layout)
                for name, layout in dict(header["attentions"]).items()
            }
            return Statistics(layers, attentions, header["source"], header["runs"])

    @staticmethod
    def source_of(path: Path) -> Mapping[str, Any]:
        with _opened(path) as (_, header):
            return dict(header["source"])


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file and its header."""
    if not path.exists():
        raise BytefusionError(f"There is no statistics file {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads(file.metadata()["bytefusion.statistics"])
            if header["format"] != FORMAT:
                raise BytefusionError(
                    f"{path} has statistics format {header['format']}, and this release reads "
                    f"format {FORMAT}. Upgrade bytefusion."
                )
            yield file, header
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise BytefusionError(
            f"{path} is not a whole statistics file ({error}). "
            "`bytefusion calibrate --output FILE` writes one."
        ) from error


def _read_layer(file: Any, name: str, runs: int, count: int, products: int) -> LayerStatistics:
    bounds, bounds_mean, mean, rows = (
        _read(file, name, part, signed=True) for part in ("bounds", "bounds_mean", "mean", "sample")
    )
    bounds_variance, variance, keys, weight_amax, gain = (
        _read(file, name, part, signed=False)
        for part in ("bounds_variance", "variance", "sample_keys", "weight_amax", "gain")
    )
    return LayerStatistics(
        bounds,
        Moments(runs, bounds_mean, bounds_variance),
        Moments(count, mean, variance),
        Sample(rows, keys),
        weight_amax,
        gain,
        products,
    )


def _read(file: Any, name: str, part: str, signed: bool) -> Tensor:
    tensor: Tensor = file.get_tensor(f"{name}/{part}").clone()
    if not tensor.sum(dtype=torch.float32).isfinite() or not (signed or tensor.min() >= 0):
        raise ValueError(f"{name} has an impossible {part}")
    return tensor
