"""Decodes or encodes an image in tiles, where the whole of it would take too much memory.

The VAE normalizes by the statistics of all that it is given, so a tile of sky alone comes out
in other colours. So each tile is a mosaic of patches from all over the image.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bytefusion.models.components import Component, Engine, Shapes, Tensors
from bytefusion.precision import Precision
from bytefusion.settings import SMALLEST_TILE

MEMORY_SHARE = 3 / 8  # of the device's, for decoding. The rest is for the engines' weights.
_MAPS = 5.2  # TensorRT's scratch for SDXL's decoder, in feature maps of its last block
BANDS = 2  # to a tile, along each axis
_OVERLAP = 8  # latents, at the least

Band = tuple[int, int]  # its first latent, and the one after its last


def device_memory(device: torch.device) -> int | None:
    """All of it, not what is free, so that a machine always draws the same image."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    known = hasattr(os, "sysconf")  # not on Windows
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else None


def largest_tile(decoder: Component, floats: Precision, memory: int) -> int:
    """The side, in pixels, of the largest square that decodes within the share of `memory`."""
    per_pixel = _MAPS * decoder.config["block_out_channels"][0] * floats.dtype.itemsize
    return max(math.isqrt(int(MEMORY_SHARE * memory / per_pixel)) // 8 * 8, SMALLEST_TILE)


def tile_of(whole: Shapes, side: int | None) -> Shapes:
    """`whole` itself, unless it has more area than a square of `side` latents."""
    if side is None or whole.height * whole.width <= side * side:
        return whole
    return replace(whole, height=min(whole.height, side), width=min(whole.width, side))


def tiled(half: Component, engine: Engine, tile: Shapes) -> Engine:
    """Takes one image of any size, where `engine` takes one whose latents have the shape `tile`."""
    (source,), names = half.inputs, list(half.outputs)
    inward, scale = (half.shape(name, Shapes())[-1] for name in (source, names[0]))

    def run(inputs: Mapping[str, Tensor]) -> Tensors:
        whole = inputs[source]
        height, width = (side // inward for side in whole.shape[2:])
        if (height, width) == (tile.height, tile.width):
            return engine(inputs)
        channels = [half.shape(name, tile)[1] for name in names]
        total = whole.new_zeros(1, sum(channels), height * scale, width * scale)
        weight = torch.zeros_like(total[0, 0])
        bands = _bands(height, tile.height), _bands(width, tile.width)
        for rows, columns in itertools.product(*bands):
            strip = torch.cat([whole[:, :, band] for band, _ in _places(rows, inward)], 2)
            mosaic = torch.cat([strip[..., band] for band, _ in _places(columns, inward)], 3)
            result = torch.cat([*map(engine({source: mosaic}).__getitem__, names)], 1)
            patches = itertools.product(_places(rows, scale), _places(columns, scale))
            for (down, top), (across, left) in patches:
                fade = _fade(down, result)[:, None] * _fade(across, result)
                total[..., down, across].addcmul_(result[..., top, left], fade)
                weight[down, across].add_(fade)
        return dict(zip(names, total.div_(weight).chunk(len(names), 1), strict=True))

    return run


def _bands(length: int, tile: int) -> list[list[Band]]:
    """For each tile along an axis, its bands. They are spread evenly, and overlap."""
    if length == tile:
        return [[(0, length)]]
    sizes = [(tile + band) // BANDS for band in range(BANDS)]
    room = length - sizes[-1]
    count = math.ceil((math.ceil(room / (sizes[0] - _OVERLAP)) + 1) / BANDS)
    starts = [index * room // (BANDS * count - 1) for index in range(BANDS * count)]
    return [
        [(start, start + size) for start, size in zip(starts[index::count], sizes, strict=True)]
        for index in range(count)
    ]


def _places(bands: list[Band], scale: int) -> Iterator[tuple[slice, slice]]:
    """Each band's pixels in the image, and in its tile."""
    offset = 0
    for first, last in bands:
        size = (last - first) * scale
        yield slice(first * scale, last * scale), slice(offset, offset + size)
        offset += size


def _fade(band: slice, like: Tensor) -> Tensor:
    """Each pixel's distance from the band's edge, where the VAE saw the wrong neighbours."""
    length: int = band.stop - band.start
    return (length / 2 - (torch.arange(length, device=like.device) - (length - 1) / 2).abs()) ** 2
