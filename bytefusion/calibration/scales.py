"""Chooses one quantizer's scales, and estimates the error that it adds to the image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bytefusion.calibration.statistics import LayerStatistics
from bytefusion.precision import Precision

LARGEST = {Precision.INT8: 127, Precision.FP8: 448}
# SmoothQuant's alpha (Xiao et al., 2023): how much of the inputs' range moves into the weights.
_ALPHAS = torch.linspace(0.3, 1, 8)[:, None]
_POOLING_QUANTILE = 0.75  # a mean over channels would let outlier channels set every margin
_ROW_PEAK = 12  # a row's largest squared weight over its mean, were they Gaussian
_FP8_NOISE = 7e-4  # of rounding to three bits of mantissa, as a share of the value squared


@dataclass(frozen=True, eq=False)
class LayerScales:
    """The quantizer reads `(input - centre) * smoothing`; the weights and the bias undo that.

    Layers that read the same tensor share one instance, and so one quantizer.
    """

    amax: float  # of what the quantizer reads
    smoothing: Tensor | None = None
    centre: Tensor | None = None
    inputs: LayerStatistics | None = None  # the weights are rounded to suit these


def plain_scales(seen: LayerStatistics) -> LayerScales:
    return LayerScales(expected_bounds(seen).abs().max().item(), inputs=seen)


def pooled_scales(each: Sequence[LayerScales]) -> LayerScales:
    """One quantizer for a tensor that several were chosen for. It clips no more than they do."""
    rooms = [scales.amax / scales.smoothing for scales in each if scales.smoothing is not None]
    if not rooms:
        return max(each, key=lambda scales: scales.amax)
    room = torch.stack(rooms).log().mean(0).exp()  # each channel's reach, before it is smoothed
    amax = room.log().mean().exp().item()
    return replace(each[0], amax=amax, smoothing=amax / room)


def uncentred(scales: LayerScales) -> LayerScales:
    """The same step, with each channel shrunk as far as it must be to fit without centring."""
    if scales.centre is None:
        return scales
    assert scales.inputs is not None and scales.smoothing is not None
    room = scales.amax / expected_bounds(scales.inputs).abs().amax(0)
    return LayerScales(scales.amax, scales.smoothing.minimum(room), inputs=scales.inputs)


def choose_scales(
    readers: Sequence[LayerStatistics], precision: Precision
) -> tuple[LayerScales, list[float]]:
    """The scales for layers that read one tensor, and the squared error expected of each."""
    seen, gains = readers[0], torch.stack([reader.gain for reader in readers])
    if precision is Precision.FP8:  # its exponent covers uneven channels without smoothing
        power = (
            2 * seen.values.variance + seen.values.mean**2
        )  # the bias makes up for the weights' mean
        return plain_scales(seen), (_FP8_NOISE * gains @ power).tolist()

    # Centring gives back the half of the range that is empty after SiLU.
    low, high = expected_bounds(seen)
    centre, reach = (low + high) / 2, _floored((high - low) / 2)
    weights = _floored(torch.stack([reader.weight_amax for reader in readers]).amax(0))
    candidates = weights ** (1 - _ALPHAS) / reach**_ALPHAS
    candidates /= candidates.log().mean(1, keepdim=True).exp()  # near 1, as FP16 must hold them
    amaxes = (candidates * reach).amax(1, keepdim=True)
    errors = _int8_errors(candidates * LARGEST[precision] / amaxes, gains, seen.values.variance)
    best = errors.sum(0).argmin()
    scales = LayerScales(amaxes[best].item(), candidates[best].clone(), centre, seen)
    return scales, errors[:, best].tolist()


def expected_bounds(seen: LayerStatistics) -> Tensor:
    """The bounds that prompts unseen should keep to, per channel.

    One clipped channel costs more than coarser steps in all, so each bound moves out by a multiple
    of how much it varied between runs. The fewer the runs, the larger the multiple.
    """
    runs, variance = seen.run_bounds.count, seen.run_bounds.variance
    typical_deviation = get_channel_quantile(variance.sqrt(), seen.weight_amax, _POOLING_QUANTILE)
    pooled = variance.lerp(typical_deviation**2, 0.75)
    prior = (0.1 * (seen.bounds - seen.values.mean)) ** 2 / runs  # one run has no variance
    margin: Tensor = 11 / runs**0.5 * (pooled + prior).sqrt()
    return seen.bounds + margin * torch.tensor([[-1], [1]])


def get_channel_quantile(values: Tensor, weight_amax: Tensor, quantile: float) -> Tensor:
    """Return a quantile over the channels of `values`, in the units of each channel.

    `values` and the result have shape (rows, channels). Channels are compared by their effect on
    the layer's output, which is a value times the channel's `weight_amax`.
    """
    weights = _floored(weight_amax)
    return (values * weights).quantile(quantile, dim=1, keepdim=True) / weights


def _int8_errors(steps_per_unit: Tensor, gains: Tensor, variance: Tensor) -> Tensor:
    """Shape (readers, candidates). Rounding adds noise with a variance of 1/12 step squared."""
    columns = gains[:, None] / steps_per_unit**2  # the smoothed weights' power, by input channel
    row_peak = _ROW_PEAK * columns.mean(2) + columns.amax(2)
    from_weights = row_peak / 127**2 * (variance * steps_per_unit**2).sum(1)
    errors: Tensor = (columns.sum(2) + from_weights) / 12
    return errors


def _floored(amax: Tensor) -> Tensor:
    # A channel that was silent during calibration must not be amplified without bound.
    return amax.clamp(min=max(amax.max().item() * 1e-3, 1e-3))
