"""Which steps call the UNet under `--fast`, and what stands in for it on the others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bytefusion.pipelines.schedulers import Leg, stepper

_HISTORY = 3
_RIDGE = 1e-12
_IMPULSE = 1e-3  # small, so that a scheduler which clips stays linear


@dataclass(frozen=True)
class Shortcut:
    calls: frozenset[int]  # the steps that call the UNet
    gram: Tensor  # from gram_of
    responses: Tensor  # from step_responses

    @staticmethod
    def of(calls: int, gram: Tensor, responses: Tensor) -> Shortcut:
        """A call is needed where the predictions bend, by as much as that step moves the result."""
        bend = torch.eye(len(gram), dtype=gram.dtype).diff(2, dim=0)
        errors = (bend @ gram * bend).sum(1).clamp(min=0).sqrt() * responses[-1, 2:].abs()
        return Shortcut(place_calls(errors.tolist(), calls), gram, responses)


class Forecast:
    """Stands in for the UNet with the mix of its last predictions that best fits this model.

    The next call shows how far off that was. The scheduler is linear, so the latents can be put
    right afterwards, as if the steps between had been interpolated.
    """

    def __init__(self, shortcut: Shortcut) -> None:
        self.calls, self._gram, self._responses = shortcut.calls, shortcut.gram, shortcut.responses
        self._known: dict[int, Tensor] = {}
        self._surprises: list[tuple[list[float], Tensor]] = []  # with each one's effect by step

    def guess(self, step: int) -> Tensor:
        terms = map(torch.mul, self._known.values(), self._mix(step).tolist())
        return sum(terms, next(terms))

    def record(self, step: int, prediction: Tensor) -> None:
        known = list(self._known)
        if known and (skipped := slice(known[-1] + 1, step)).start < step:
            # What each step's miss has in common with this one's.
            shared = self._gram[:, step] - self._gram[:, known] @ self._mix(step)
            shares = shared[skipped] / (shared[step].abs() + _RIDGE * self._gram[step, step])
            effect = self._responses[:, skipped] @ shares.nan_to_num().float()
            self._surprises.append((effect.tolist(), prediction - self.guess(step)))
        self._known = dict([*self._known.items(), (step, prediction)][-_HISTORY:])

    def corrected(self, step: int, latents: Tensor) -> Tensor:
        """`latents` are the scheduler's own, after this step."""
        return sum((effect[step] * surprise for effect, surprise in self._surprises), latents)

    def _mix(self, step: int) -> Tensor:
        """Least-squares weights of the known predictions."""
        rows = self._gram[list(self._known)]
        inverse: Tensor = torch.linalg.pinv(rows[:, list(self._known)], rtol=_RIDGE, hermitian=True)
        return inverse @ rows[:, step]


def gram_of(predictions: Iterable[Tensor]) -> Tensor:
    """The mean product of every two steps' predictions, over one whole run."""
    rows = torch.stack([prediction.flatten().cpu() for prediction in predictions]).double()
    return rows @ rows.T / rows.shape[1]


def step_responses(leg: Leg) -> Tensor | None:
    """How the latents after each step (rows) move with each step's prediction (columns).

    None if the steps add noise. It uses up the scheduler: each step gets an impulse in a lane of
    its own, and one lane gets none.
    """
    scheduler, count = leg.scheduler, len(leg.steps)
    impulses = _IMPULSE * torch.eye(count, count + 1)
    lanes, rows = torch.zeros(1, 1, 1, count + 1), []
    step = stepper(scheduler, [torch.Generator()])
    for impulse, timestep in zip(impulses, scheduler.timesteps[leg.steps], strict=True):
        scheduler.scale_model_input(lanes, timestep)
        lanes = step(impulse.view_as(lanes), timestep, lanes)
        rows.append(lanes.flatten()[:-1] / _IMPULSE)
    return None if lanes[..., -1].any() else torch.stack(rows)


def place_calls(errors: Sequence[float], calls: int) -> frozenset[int]:
    """The steps that call the UNet: the first two, and the rest densest where `errors` are large.

    A gap's error grows with the cube of its length, so the total is least when the density of
    calls follows the cube root of the error.
    """
    need, left = np.cbrt(np.asarray(errors)), calls - 2
    need += 0.01 * need.max() or 1  # no step is taken to be free
    density, full = np.ones(len(need)), np.zeros(len(need), bool)
    while not full.all():  # a step takes one call at most, and what is over goes to the others
        density[~full] = need[~full] * (left - full.sum()) / need[~full].sum()
        if density.max() <= 1:
            break
        full |= density >= 1
        density[full] = 1
    chosen = np.searchsorted(density.cumsum(), np.arange(1, left + 1) - 1e-6)
    return frozenset({0, 1, *(2 + chosen).tolist()})
