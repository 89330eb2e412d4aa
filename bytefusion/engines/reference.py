"""Checks an engine against what the stock PyTorch module gives in FP32."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from itertools import chain
from statistics import geometric_mean, median

import torch
from torch import Tensor

from bytefusion.engines.deviation import (
    Deviation,
    measure_deviation,
    run_reference_inputs,
)
from bytefusion.errors import BytefusionError
from bytefusion.models.components import Component, Engine, Shapes, Tensors
from bytefusion.precision import Precision

log = logging.getLogger(__name__)

# Relative errors that always pass, by device and by the precision of the float layers. They cover
# what the simulation leaves out, such as TF32 and accumulation in FP16 on a GPU.
BASE_TOLERANCES = {
    "cpu": {Precision.FP32: 0.001, Precision.FP16: 0.002, Precision.BF16: 0.01},
    "cuda": {Precision.FP32: 0.01, Precision.FP16: 0.03, Precision.BF16: 0.03},
}
# Multiples of the expected error. One row's error varies far more than the mean of all rows'.
_MEAN_ERROR_FACTOR = 2
_ROW_ERROR_FACTOR = 6
_MAX_ROW_EXCESS = 0.1  # over _MEAN_ERROR_FACTOR times the expected error, however large that is
_GAIN_TOLERANCE = 0.03
_GAIN_ERROR_FACTOR = 0.25  # rounding noise is nearly orthogonal to the output
_MIN_PROMPT_GAIN = 0.5  # of the expected one
_HIGH_ERROR = 0.25  # a warning, for one sample
_UNUSABLE_ERROR = 0.5  # an error, for every sample


class WrongOutput(BytefusionError):
    """An engine ran, and what it gave cannot be right."""


def check(
    engine: Engine,
    component: Component,
    precision: Precision,
    reference: Tensors,
    shapes: Shapes,
    base_tolerance: float,
    expected_deviations: Iterable[Deviation],
) -> None:
    """Raise WrongOutput unless the engine deviates from `reference` as its precision should.

    The engine passes if it is within `base_tolerance`, or consistent with one of
    `expected_deviations`. Those are costly, so each is read only after the one before it failed.
    """
    outputs = run_reference_inputs(engine, component, reference, shapes.batch)
    require_finite(component, precision, outputs)
    actual = measure_deviation(component, outputs, reference)
    no_deviation = measure_deviation(component, reference, reference)
    for expected in chain([no_deviation], expected_deviations):
        fault = find_fault(actual, expected, base_tolerance, shapes)
        if fault is None:
            _check_absolute_error(component, precision, actual)
            return
    raise WrongOutput(
        f"{component.label} in {precision.name} differs from PyTorch FP32: {fault}. The engine is "
        "faulty. Try another --backend or another precision."
    )


def find_fault(
    actual: Deviation, expected: Deviation, base_tolerance: float, shapes: Shapes
) -> str | None:
    """Return a description of the first limit that `actual` exceeds, or None."""
    pixel_count = shapes.height * shapes.width
    size_factor = 1 + 2 / math.sqrt(pixel_count)  # the error of a few values varies more
    for name in actual.errors:
        expected_errors = [size_factor * error for error in expected.errors[name]]
        fault = _find_error_fault(actual.errors[name], expected_errors, base_tolerance)
        if fault is None:
            fault = _find_gain_fault(actual.gains[name], expected.gains[name], expected_errors)
        if fault is not None:
            return f"its output {name!r} {fault}"
    return _find_prompt_fault(actual, expected, base_tolerance, pixel_count)


def _find_error_fault(
    errors: list[float], expected_errors: list[float], base_tolerance: float
) -> str | None:
    mean_limits = []
    for row, (error, expected_error) in enumerate(zip(errors, expected_errors, strict=True)):
        mean_limit = math.hypot(_MEAN_ERROR_FACTOR * expected_error, base_tolerance)
        row_limit = math.hypot(_ROW_ERROR_FACTOR * expected_error, base_tolerance)
        row_limit = min(row_limit, mean_limit + _MAX_ROW_EXCESS)
        if error > row_limit:
            return f"has an error of {error:.2%} for sample {row} (the limit is {row_limit:.2%})"
        mean_limits.append(mean_limit)
    if min(errors) > 0 and geometric_mean(errors) > geometric_mean(mean_limits):
        return (
            f"has a mean error of {geometric_mean(errors):.2%} "
            f"(the limit is {geometric_mean(mean_limits):.2%})"
        )
    return None


def _find_gain_fault(
    gains: list[float], expected_gains: list[float], expected_errors: list[float]
) -> str | None:
    """Clipping changes the gain, so any value from 1 to the expected gain is valid."""
    excesses = []
    for gain, expected_gain, error in zip(gains, expected_gains, expected_errors, strict=True):
        distance = max(gain - max(expected_gain, 1), min(expected_gain, 1) - gain)
        excesses.append(distance - _GAIN_TOLERANCE - _GAIN_ERROR_FACTOR * error)
    if median(excesses) > 0:
        return f"is scaled by {median(gains):.2f} (expected {median(expected_gains):.2f})"
    return None


def _find_prompt_fault(
    actual: Deviation, expected: Deviation, base_tolerance: float, pixel_count: int
) -> str | None:
    """A prompt's effect can be smaller than the rounding noise, but noise averages out in a fit."""
    if actual.prompt_effect == 0:
        return None
    *_, last_output_errors = expected.errors.values()
    noise = math.hypot(last_output_errors[-1], base_tolerance)
    margin = 3 * noise / (actual.prompt_effect * math.sqrt(pixel_count))
    limit = _MIN_PROMPT_GAIN * min(expected.prompt_gain, 1) - margin
    if actual.prompt_gain < limit:
        return (
            f"another prompt has {actual.prompt_gain:.0%} of its expected effect "
            f"(the minimum is {limit:.0%})"
        )
    return None


def _check_absolute_error(component: Component, precision: Precision, actual: Deviation) -> None:
    """An engine can match its recipe, and the recipe still be unusable."""
    *_, errors = actual.errors.values()
    difference = f"{component.label} in {precision.name} differs from PyTorch FP32 by"
    if min(errors) > _UNUSABLE_ERROR:
        raise WrongOutput(
            f"{difference} {min(errors):.0%} or more for every sample (the limit is "
            f"{_UNUSABLE_ERROR:.0%}). {_advice(component, precision)}"
        )
    if max(errors) > _HIGH_ERROR:
        log.warning(
            "%s up to %.0f%%, as inputs can be outside its calibrated ranges. %s",
            difference,
            100 * max(errors),
            _advice(component, precision),
        )


def require_finite(
    component: Component, precision: Precision, outputs: Mapping[str, Tensor]
) -> None:
    if not all(torch.isfinite(value).all() for value in outputs.values()):
        raise WrongOutput(
            f"{component.label} gave NaN or infinity in {precision.name}. "
            + _advice(component, precision)
        )


def _advice(component: Component, precision: Precision) -> str:
    if component.folder == "vae" and precision is not Precision.FP32:
        return "Try --vae-precision fp32."
    if precision.quantized:
        return "Try a lower --quant-level, a larger --calibration-size, or float."
    if precision is Precision.FP32:
        return "Check the checkpoint and the settings, or try another --backend."
    return "Try --fp32." if precision is Precision.BF16 else "Try --bf16 or --fp32."
