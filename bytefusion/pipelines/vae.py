"""Measures a VAE on synthetic pictures: its range for FP16, and its statistics for INT8."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

import torch
from torch import Tensor

from bytefusion.calibration.pictures import dead_leaves, extremes, repeated, varied
from bytefusion.calibration.sensitivity import measure_gains
from bytefusion.calibration.statistics import Statistics
from bytefusion.errors import BytefusionError
from bytefusion.models.components import Component, Shapes
from bytefusion.models.modules import TorchModule
from bytefusion.models.rescale import PROBE_SIDE
from bytefusion.progress import progress_bar
from bytefusion.store import Json

CALIBRATION_SIDE = 192


def activation_peaks(encoder: Component, decoder: Component, device: torch.device) -> Json:
    """The largest magnitude that any layer gives out, by component name."""
    peaks = {encoder.name: torch.zeros(()), decoder.name: torch.zeros(())}

    def record(name: str, _layer: object, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            peaks[name] = peaks[name].maximum(output.abs().max().cpu())

    encode, decode = (TorchModule(c, torch.float32, device, True) for c in (encoder, decoder))
    for half in (encode, decode):
        for layer in half.module.modules():
            layer.register_forward_hook(partial(record, half.component.name))
    for picture in (dead_leaves(PROBE_SIDE, 3), *extremes(PROBE_SIDE)):
        decode({"latents": encode({"image": picture})["mean"]})
    if not all(peak.isfinite() for peak in peaks.values()):
        raise BytefusionError("The VAE gave NaN or infinity in FP32. Check its weights.")
    return {name: peak.item() for name, peak in peaks.items()}


def sample_latents(encoder: Component, shapes: Shapes, device: torch.device) -> Tensor:
    """A small picture's latents, tiled. Plain noise is outside an INT8 decoder's range."""
    encode = TorchModule(encoder, torch.float32, device, streamed=True)
    tile = encode({"image": dead_leaves(PROBE_SIDE, 14)})["mean"].cpu()
    return repeated(tile, shapes.height, shapes.width)


def calibrate_decoder(
    encoder: Component, decoder: Component, device: torch.device, source: Json
) -> Statistics:
    from bytefusion.calibration.observe import Observer  # ModelOpt takes seconds to import

    encode, observed, plain = (
        TorchModule(component, torch.float32, device) for component in (encoder, decoder, decoder)
    )
    observer = Observer(observed.module.decoder, decoder.label, source)

    def decode(module: TorchModule, picture: Tensor) -> Tensor:
        with torch.no_grad():
            latents = encode({"image": picture})["mean"]
        return module({"latents": latents})["image"]

    def runs() -> Iterator[Statistics]:
        pictures = varied(CALIBRATION_SIDE)
        with progress_bar("Calibrating the VAE", len(pictures)) as bar:
            for seed, picture in enumerate(pictures):
                yield observer.watch(partial(decode, observed, picture), range(seed, seed + 1))
                bar.update()

    seen = reduce(Statistics.merged, runs())
    seen = seen.with_gains(
        measure_gains(plain.module.decoder, partial(decode, plain, dead_leaves(PROBE_SIDE, 3)), 0)
    )
    layers = {f"decoder.{name}": layer for name, layer in seen.layers.items()}
    return Statistics(layers, {}, source, seen.runs)
