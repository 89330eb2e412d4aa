"""The numbers of a quantized layer: its input's step, and its weights in 8 bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bytefusion.calibration.scales import LARGEST, LayerScales
from bytefusion.graphs import rounding
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.operands import Operands
from bytefusion.precision import Precision

MIDDLE = 128
# Weights at a time on a CPU. Copies of whole layers would spend most of their time in page faults.
_BAND = 2**19
_MEAN_WEIGHT = 2  # an error common to all tokens does not average out, as noise does


class Quantizer:
    def __init__(self, precision: Precision, lowering: Lowering) -> None:
        self.precision, self._lowering = precision, lowering
        self._dtype = lowering.floats.dtype

    def step(self, amax: float) -> Tensor:
        return self._scale(torch.tensor(amax))

    def operands(self, floats: Operands, scales: LayerScales) -> Operands:
        """In 8 bits, on the weight's device, for an input that has been through `affine`."""
        weight, offset = floats.weight, self.affine(scales)[1]
        scale, rounder = self._weight_scale(weight, scales)
        if seen := scales.inputs:
            factors = self._factors(weight, scales)
            mean, variance = seen.values.mean * factors, seen.values.variance * factors**2
            rows = seen.sample.rows * factors - mean
            mean, rows, variance = (x.to(weight.device) for x in (mean, rows, variance))
            rounder = rounding.compensated(rounder, rows, variance)
        stored = weight.new_empty(weight.shape, dtype=self.precision.dtype)
        shift = weight.new_zeros(len(weight), dtype=torch.float32)
        for band, exact in self._smoothed(weight, scales):
            rounded = rounder(exact.div_(scale.expand(len(weight))[band, None, None]))
            stored[band] = rounded.view(-1, *weight.shape[1:])
            if seen:
                shift[band] += _over_taps(exact.sub_(rounded)) @ mean  # the errors' mean effect
            if offset is not None:
                shift[band] -= _over_taps(rounded) @ offset.to(exact)
            if self._lowering.unsigned_int8:
                shift[band] -= MIDDLE * self.step(scales.amax).item() * rounded.sum((1, 2))
        bias = shift * scale + (0 if floats.bias is None else floats.bias)
        return Operands(stored, bias if self._has_bias(floats, scales) else None, scale)

    def outline(self, floats: Operands, scales: LayerScales) -> Operands:
        """The shapes and types that `operands` gives, with no values."""
        outputs = floats.weight.shape[:1]
        with torch.device("meta"):
            return Operands(
                torch.empty(floats.weight.shape, dtype=self.precision.dtype),
                torch.empty(outputs) if self._has_bias(floats, scales) else None,
                torch.empty(() if self.precision is Precision.FP8 else outputs, dtype=self._dtype),
            )

    def bare_operands(self, linears: Sequence[Operands], scales: LayerScales) -> list[Operands]:
        """With one scale between them and no new bias, for an input that is not centred."""
        own, rounders = zip(*(self._weight_scale(x.weight, scales) for x in linears), strict=True)
        scale, rounder = torch.stack([x.max() for x in own]).max(), rounders[0]
        if seen := scales.inputs:
            # No bias will take up the errors' mean effect, so the rounding itself must cancel it.
            mean, sample = seen.values.mean, seen.sample.rows
            factors = self._factors(linears[0].weight, scales)
            rows = torch.cat([sample - mean, mean[None] * _MEAN_WEIGHT * len(sample) ** 0.5])
            rows, variance = rows * factors, seen.values.variance * factors**2
            rows, variance = rows.to(scale.device), variance.to(scale.device)
            rounder = rounding.compensated(rounder, rows, variance)

        def stored(weight: Tensor) -> Tensor:
            bands = (rounder(exact.div_(scale)) for _, exact in self._smoothed(weight, scales))
            return torch.cat([band[..., 0].to(self.precision.dtype) for band in bands])

        return [Operands(stored(linear.weight), linear.bias, scale) for linear in linears]

    def peaks(self, weight: Tensor, scales: LayerScales) -> Tensor:
        """Each output's largest weight, once the smoothing has moved into it."""
        return torch.cat([_row_amax(exact) for _, exact in self._smoothed(weight, scales)])

    def affine(self, scales: LayerScales) -> tuple[Tensor | None, Tensor | None]:
        """The input's factors and offsets as the graph rounds them, which the weights must undo."""
        smoothing = None if scales.smoothing is None else scales.smoothing.to(self._dtype)
        if scales.centre is None:
            return smoothing, None
        # Whole steps, so that zero stays exact: it is the padding, and the commonest value.
        step = self.step(scales.amax).float()
        centre = scales.centre if smoothing is None else scales.centre * smoothing
        return smoothing, (-(centre / step).round() * step).to(self._dtype)

    def _has_bias(self, floats: Operands, scales: LayerScales) -> bool:
        """Never decided by the weights' values, as a refit can change those but not the graph."""
        sources = floats.bias, scales.inputs, scales.centre
        return self._lowering.unsigned_int8 or any(source is not None for source in sources)

    def _factors(self, weight: Tensor, scales: LayerScales) -> Tensor:
        smoothing = self.affine(scales)[0]
        return torch.ones(weight.shape[1]) if smoothing is None else smoothing.float()

    def _smoothed(self, weight: Tensor, scales: LayerScales) -> Iterator[tuple[slice, Tensor]]:
        """Bands of outputs, each a copy (outputs, channels, taps) that undoes the smoothing."""
        factors = self._factors(weight, scales)[:, None].to(weight.device)
        count = max(_BAND // weight[0].numel(), 1) if weight.is_cpu else len(weight)
        for start in range(0, len(weight), count):
            band = slice(start, start + count)
            exact = weight[band].to(torch.float32, copy=True)
            yield band, exact.reshape(*exact.shape[:2], -1).div_(factors)

    def _weight_scale(self, weight: Tensor, scales: LayerScales) -> tuple[Tensor, rounding.Rounder]:
        """INT8 has a scale per output channel; FP8 has one, as TensorRT's fast kernels want."""
        peaks = self.peaks(weight, scales)
        if self.precision is Precision.FP8:
            return self._scale(peaks.max()), rounding.to_fp8
        if self._lowering.paired_int8:
            sums = [_row_amax(rounding.pair_sums(x)) for _, x in self._smoothed(weight, scales)]
            return self._scale(peaks.maximum(torch.cat(sums))), rounding.to_paired_int8
        return self._scale(peaks), rounding.to_int8

    def _scale(self, amax: Tensor) -> Tensor:
        """Rounded up to the graph's float type, so that it is never zero and `amax` never clips."""
        exact = (amax / LARGEST[self.precision]).clamp(min=2**-24)
        rounded = exact.to(self._dtype)
        return rounded.where(rounded >= exact, rounded.nextafter(rounded.new_tensor(torch.inf)))


def _over_taps(weight: Tensor) -> Tensor:
    return weight[..., 0] if weight.shape[2] == 1 else weight.sum(2)


def _row_amax(weight: Tensor) -> Tensor:
    return torch.maximum(weight.amax((1, 2)), -weight.amin((1, 2)))
