"""Made-up statistics."""

from dataclasses import replace

import torch

from bytefusion.calibration.moments import Moments
from bytefusion.calibration.statistics import LayerStatistics, Sample


def statistics_of(inputs, weight_amax=None, gain=1.0, products=1):
    """As if one run had fed a layer the rows of `inputs`."""
    bounds, ones = torch.stack(inputs.aminmax(dim=0)), torch.ones(inputs.shape[1])
    return LayerStatistics(
        bounds,
        Moments(32, bounds, torch.zeros_like(bounds)),
        Moments.of(inputs),
        Sample(inputs, torch.linspace(0, 1, len(inputs))),
        ones if weight_amax is None else weight_amax,
        gain * ones,
        products,
    )


def narrowed(layer, factor):
    """With wrong bounds, so that its quantizer clips."""
    steady = replace(layer.run_bounds, variance=layer.run_bounds.variance / factor**2)
    return replace(layer, bounds=layer.bounds / factor, run_bounds=steady)
