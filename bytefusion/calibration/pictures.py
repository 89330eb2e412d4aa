"""Synthetic pictures, so that calibration needs no photographs."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Maker = Callable[[int, int], Tensor]  # from a side and a seed


def dead_leaves(side: int, seed: int) -> Tensor:
    """Overlapping discs of every size, whose edges and spectrum are like a photograph's.

    The shape is (1, 3, side, side), and values run from -1 to 1.
    """
    generator = torch.Generator().manual_seed(seed)
    y, x = torch.meshgrid(*[torch.linspace(0, 1, side)] * 2, indexing="ij")
    picture, count = torch.zeros(3, side, side), 20 << seed % 5
    for rank, (left, top, light, *tint) in enumerate(torch.rand(count, 6, generator=generator)):
        inside = torch.hypot(x - left, y - top) < 1.2 / (rank + 1) ** 0.7
        picture[:, inside] = (2 * light - 1 + 1.6 * (torch.tensor(tint) - 0.5))[:, None]
    soft = F.avg_pool2d(picture[None], 1 + 2 * (seed % 3), 1, seed % 3, count_include_pad=False)
    return (soft + 0.03 * (seed % 2) * torch.randn(soft.shape, generator=generator)).clamp(-1, 1)


def varied(side: int) -> list[Tensor]:
    """Eight like photographs, and four flat colours, which reach ranges that those never do."""
    colours = torch.tensor(
        [[0.9, 0.9, 0.9], [-0.9, -0.9, -0.9], [-0.6, 0.2, 0.9], [0.9, 0.6, -0.9]]
    )
    flat = colours.view(-1, 1, 3, 1, 1).repeat(1, 1, 1, side, side)
    return [*(dead_leaves(side, seed) for seed in range(8)), *flat]


def extremes(side: int) -> list[Tensor]:
    """White, black and noise."""
    white = torch.ones(1, 3, side, side)
    noise = torch.rand(white.shape, generator=torch.Generator().manual_seed(0))
    return [white, -white, 2 * noise - 1]


def hint(side: int, seed: int) -> Tensor:
    """In turn like the edges, depths, colours, drawings and poses that ControlNets read: 0 to 1."""
    colours = dead_leaves(side, 30 * seed + (0, 6, 12)[seed % 3]) / 2 + 0.5  # sharp and clean
    grey = colours.mean(1, keepdim=True)
    edges = (F.max_pool2d(grey, 3, 1, 1) - grey > 0.02).float()
    kinds = edges, grey, colours, 1 - edges, F.max_pool2d(edges, 5, 1, 2) * colours
    return kinds[seed % len(kinds)].expand_as(colours)


def hole(side: int, seed: int) -> Tensor:
    """A mask: in turn a box, all but a box, and everything."""
    corners = torch.rand(2, 2, generator=torch.Generator().manual_seed(seed))
    (top, left), (bottom, right) = (side * (0.4 * corners + torch.tensor([[0], [0.6]]))).long()
    box = torch.zeros(1, 1, side, side)
    box[..., top:bottom, left:right] = 1
    return (box, 1 - box, torch.ones_like(box))[seed % 3]


def sized(make: Maker, height: int, width: int, seed: int) -> Tensor:
    """Cut from a square, which repeats where the picture is very long."""
    side = min(max(height, width), 1024)
    return repeated(make(side, seed), height, width)


def repeated(square: Tensor, height: int, width: int) -> Tensor:
    rows, columns = (torch.arange(side) % square.shape[-1] for side in (height, width))
    return square[:, :, rows[:, None], columns]
