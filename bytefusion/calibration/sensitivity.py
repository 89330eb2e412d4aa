"""How far noise in each layer's input moves the finished result."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from bytefusion.calibration.levels import matrix_layers


def measure_gains(model: nn.Module, work: Callable[[], Tensor], seed: int) -> dict[str, Tensor]:
    """Each layer's squared gradients, per input channel, of a random projection of the result.

    On average that is the result's squared error for noise of variance 1 in that channel
    (Hutchinson, 1989). So one backward pass through all of `work`'s steps measures every layer.
    """
    layers = matrix_layers(model)
    gains = {name: torch.zeros(layer.weight.shape[1]) for name, layer in layers.items()}
    anchor = torch.zeros((), requires_grad=True)

    def record(name: str, gradient: Tensor) -> None:
        gradient = gradient.movedim(1, -1) if gradient.ndim == 4 else gradient
        gains[name] += gradient.square().sum(tuple(range(gradient.ndim - 1))).cpu()

    def tap(name: str, _layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        own = inputs[0] + anchor  # other layers may read the same tensor
        own.register_hook(partial(record, name))  # type: ignore[no-untyped-call]
        return own

    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(tap, name)))
        result = work()
        direction = torch.randn(result.shape, generator=torch.Generator().manual_seed(seed))
        torch.autograd.backward(result, direction.to(result))
    return gains
