"""Rounds weights to 8 bits so that their errors cancel on the inputs that the layer really gets."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Rounder = Callable[[Tensor], Tensor]
# Weights have the shape (outputs, channels, taps), and are in units of their scale.

_BLOCKS = 16
_DAMPING = 0.35  # how far a sample much smaller than the layer is distrusted
_NEIGHBOUR_CORRELATION = 0.5  # of adjacent pixels in a feature map
_EXPONENT_BITS = 0x7F800000
PAIR_LIMIT = 128  # 255 times this still fits 16 bits


def to_int8(weights: Tensor) -> Tensor:
    return weights.round().clamp_(-127, 127)


def to_paired_int8(weights: Tensor) -> Tensor:
    """For kernels that add the products of channels 2i and 2i + 1 in 16 bits."""
    rounded = to_int8(weights)
    sums = pair_sums(rounded)
    rounded[:, 1::2] -= sums - sums.clamp(-PAIR_LIMIT, PAIR_LIMIT)
    return rounded


def pair_sums(weights: Tensor) -> Tensor:
    return weights[:, :-1:2] + weights[:, 1::2]


def to_fp8(weights: Tensor) -> Tensor:
    """As a cast to E4M3 and back, which takes several times as long on a CPU."""
    clamped = weights.clamp(-448, 448)
    power = (clamped.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=2**-6)
    # Added to a number this much larger, it keeps three bits after its first.
    return clamped.add_(power, alpha=1.5 * 2**20).sub_(power, alpha=1.5 * 2**20)


def compensated(rounder: Rounder, rows: Tensor, variance: Tensor) -> Rounder:
    """GPTQ (Frantar et al., 2023), with the inputs' covariance taken as low-rank plus diagonal.

    `rows` is a centred sample of the inputs, and `variance` is theirs. Channels are rounded a block
    at a time, loudest first, each block first moved to undo what it can of the error so far. Each
    output is rounded on its own, so the result may be given a few at a time.
    """
    channels, order = len(variance), _loudest_first(variance)
    basis = rows.T / len(rows) ** 0.5  # (channels, rank)
    if len(rows) > channels:
        basis = torch.linalg.qr(basis.T, mode="r").R.T
    distrust = _DAMPING * channels / (channels + len(rows))
    levers = basis / (distrust * (variance + 1e-3 * variance.mean() + 1e-30))[:, None]
    # In double precision, as blocks are subtracted from it until only the identity is left.
    reach = levers.T.double() @ basis.double() + torch.eye(basis.shape[1], device=basis.device)
    width, back, blocks = 2 * -(-channels // (2 * _BLOCKS)), order.argsort(), []
    for block in torch.split(order, width):
        lever, effect = levers[block].T.double(), basis[block]
        blocks.append((torch.linalg.solve(reach, lever).float(), effect))
        reach -= lever @ effect.double()

    def rounded(weights: Tensor) -> Tensor:
        outputs, _, taps = weights.shape
        by_tap = weights.permute(2, 0, 1).reshape(-1, channels).index_select(1, order)
        error = basis.new_zeros(len(by_tap), basis.shape[1])
        for exact, (remedy, effect) in zip(torch.split(by_tap, width, 1), blocks, strict=True):
            moved = torch.addmm(exact, error, remedy, alpha=-1)
            near = rounder(moved) if taps == 1 else _round_taps(moved, taps, rounder)
            error.addmm_(near - exact, effect)
            exact.copy_(near)
        return by_tap.index_select(1, back).view(taps, outputs, -1).permute(1, 2, 0).contiguous()

    return rounded


def _loudest_first(variance: Tensor) -> Tensor:
    """An order of the channels that keeps each pair together."""
    channels = torch.arange(len(variance), device=variance.device)
    loudness = torch.zeros_like(variance).index_add_(0, channels // 2, variance)[channels // 2]
    loudness[len(variance) // 2 * 2 :] = -1  # an odd one out goes last
    return loudness.argsort(descending=True, stable=True)


def _round_taps(weights: Tensor, taps: int, rounder: Rounder) -> Tensor:
    """Each tap of a square kernel passes its error to the later ones, which read similar values."""
    by_tap = weights.view(taps, -1, weights.shape[1])
    for tap, shares in enumerate(_tap_shares(taps, weights.device)):
        near = rounder(by_tap[tap])
        by_tap[tap + 1 :] += shares[tap + 1 :, None, None] * (near - by_tap[tap])
        by_tap[tap] = near
    return weights


@cache
def _tap_shares(taps: int, device: torch.device) -> Tensor:
    places = torch.arange(math.isqrt(taps))
    along = _NEIGHBOUR_CORRELATION ** (places[:, None] - places).abs()
    upper: Tensor = torch.linalg.cholesky(torch.kron(along, along).inverse(), upper=True)
    return (upper / upper.diagonal()[:, None]).to(device)
