"""The optimization loop that every part of the demo model is trained with."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn


class Muon:
    """Orthogonalized momentum (Jordan et al., 2024) for weights of one shape, as one batch.

    torch.optim.Muon takes no convolutions and works in BF16, which many CPUs only emulate.
    """

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.weights = weights
        self.momentum = torch.zeros(len(weights), *weights[0].shape).flatten(2)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]
        grad = torch.stack(grads).flatten(2)
        update = grad.lerp(self.momentum.lerp_(grad, 0.08), 0.92)
        tall = update.shape[1] > update.shape[2]
        update = update.mT if tall else update
        update = update / (update.norm(dim=(1, 2), keepdim=True) + 1e-12)
        for _ in range(5):
            gram = update @ update.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            update = torch.baddbmm(update, polynomial, update, beta=3.4445)
        rate = 0.2 * lr * update.shape[2] ** 0.5  # the step size that AdamW would take
        for weight, change in zip(self.weights, update.mT if tall else update, strict=True):
            weight.sub_(change.reshape(weight.shape), alpha=rate)


def fit(
    name: str, model: nn.Module, loss_at: Callable[[int], Tensor], steps: int, lr: float
) -> None:
    """Muon on the hidden matrices and AdamW on the rest, warmed up, held, then decayed to zero."""
    model.to(memory_format=torch.channels_last)
    hidden, rest = defaultdict(list), []
    for key, weight in model.named_parameters():
        if weight.ndim > 1 and min(weight.shape[:2]) >= 16 and "embeddings." not in key:
            hidden[weight.shape].append(weight)
        else:
            rest.append(weight)
    muons = [Muon(weights) for weights in hidden.values()]
    adam = torch.optim.AdamW(rest, lr, betas=(0.9, 0.99), weight_decay=0, foreach=True)
    started, losses = time.monotonic(), []
    for step in range(steps):
        loss = loss_at(step)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        rate = lr * min((step + 1) / 50, 1, (1 - step / steps) / 0.7)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        for muon in muons:
            muon.step(rate)
        losses.append(loss.item())
        if (step + 1) % 100 == 0:
            mean, seconds = sum(losses[-100:]) / 100, time.monotonic() - started
            print(f"{name} {step + 1}/{steps}: loss {mean:.5f}, {seconds:.0f} s", flush=True)
    model.to(memory_format=torch.contiguous_format).requires_grad_(False)
