"""Streamed means and variances."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """Per channel, over `count` values."""

    count: int
    mean: Tensor
    variance: Tensor

    @staticmethod
    def of(values: Tensor) -> Moments:
        """The channels are on the last axis."""
        axes = tuple(range(values.ndim - 1))
        mean = values.mean(axes)
        return Moments(values.shape[:-1].numel(), mean, torch.square(values - mean).mean(axes))

    def merged(self, other: Moments) -> Moments:
        """Welford's update, in the form for whole batches (Chan, Golub and LeVeque, 1979)."""
        count = self.count + other.count
        share, gap = other.count / count, other.mean - self.mean
        variance = self.variance.lerp(other.variance, share) + share * (1 - share) * gap**2
        return Moments(count, self.mean + share * gap, variance)
