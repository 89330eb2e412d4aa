"""Measures how far an engine's outputs are from the reference outputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import Component, Engine, Tensors

_MIN_NORM = 1e-12


@dataclass(frozen=True)
class Deviation:
    """`errors` and `gains` have a list for each output, with a value for each reference row."""

    errors: dict[str, list[float]]  # the norm of the difference, over the norm of the reference
    gains: dict[str, list[float]]  # the least-squares factor from the reference to the output
    prompt_gain: float  # the same factor, for the change that another prompt causes
    prompt_effect: float  # the norm of that change in the reference, over the reference's norm


def count_reference_rows(component: Component, batch_size: int) -> int:
    """A denoiser has one more, which is the last row of the batch with another prompt."""
    return batch_size + 1 if PROMPT in component.inputs else batch_size


def run_reference_inputs(
    engine: Engine, component: Component, reference: Tensors, batch_size: int
) -> Tensors:
    """Return the engine's outputs for every row of `reference`, on the CPU."""
    inputs = {name: reference[name][:batch_size] for name in component.inputs}
    outputs = {name: value.cpu() for name, value in engine(inputs).items()}
    if PROMPT not in component.inputs:
        return outputs
    # A second call shows whether the engine replaces its cached keys and values. Only its last row
    # is compared. No row's prompt is zeros, for which an engine may have a path of its own.
    previous_prompt, new_prompt = reference[PROMPT][-2:]
    second_prompts = torch.stack([previous_prompt] * (batch_size - 1) + [new_prompt])
    second_outputs = engine(inputs | {PROMPT: second_prompts})
    return {name: torch.cat([outputs[name], second_outputs[name][-1:].cpu()]) for name in outputs}


def measure_deviation(component: Component, outputs: Tensors, reference: Tensors) -> Deviation:
    errors = {}
    gains = {}
    for name in component.outputs:
        actual = outputs[name].flatten(1)
        expected = reference[name].flatten(1)
        errors[name] = _divide_norms(actual - expected, expected).tolist()
        gains[name] = _fit_gain(actual, expected).tolist()
    if PROMPT not in component.inputs:
        return Deviation(errors, gains, prompt_gain=1, prompt_effect=0)
    # A ControlNet's last output is the only one that depends on all of its cross-attentions.
    name = list(component.outputs)[-1]
    actual_change = (outputs[name][-1] - outputs[name][-2]).flatten()
    expected_change = (reference[name][-1] - reference[name][-2]).flatten()
    prompt_gain = _fit_gain(actual_change, expected_change).item()
    prompt_effect = _divide_norms(expected_change, reference[name][-1].flatten()).item()
    return Deviation(errors, gains, prompt_gain, prompt_effect)


def _divide_norms(numerator: Tensor, denominator: Tensor) -> Tensor:
    ratio: Tensor = numerator.norm(dim=-1) / denominator.norm(dim=-1).clamp(min=_MIN_NORM)
    return ratio


def _fit_gain(actual: Tensor, expected: Tensor) -> Tensor:
    """The result is 1 where `expected` is all zeros, as an untrained ControlNet's outputs are."""
    energy = expected.square().sum(-1).clamp(min=_MIN_NORM**2)
    return 1 + ((actual - expected) * expected).sum(-1) / energy
