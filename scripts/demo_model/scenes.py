"""The demo model's world: one coloured shape on a plain background, drawn and read back."""

from __future__ import annotations

import itertools
import math
import random
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {
    "red": (220, 45, 45),
    "orange": (245, 140, 30),
    "yellow": (245, 220, 60),
    "green": (45, 165, 80),
    "blue": (40, 95, 215),
    "purple": (145, 65, 185),
    "white": (240, 240, 240),
    "black": (25, 25, 30),
}
SHAPES = ("circle", "square", "triangle", "diamond", "star", "heart", "cross", "ring")
# A shape's radius, as a share of the picture's shorter side.
SIZES = {"small": (0.22, 0.27), "large": (0.36, 0.42)}
TEMPLATES = (
    "a {subject} on {background}",
    "a {subject} on a {background} background",
    "{subject} on {background}",
    "{subject}, {background} background",
    "a picture of a {subject} on {background}",
    "the {subject} on the {background} background",
)
SUPERSAMPLING = 4


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: str
    background: str

    @property
    def held_out(self) -> bool:
        """One scene in eight is never shown to the text encoders or the UNet."""
        return zlib.crc32(f"{self.shape} {self.colour} {self.background}".encode()) % 8 == 0

    def prompt(self, size: str = "", template: str = TEMPLATES[0]) -> str:
        subject = f"{size} {self.colour} {self.shape}".strip()
        text = template.format(subject=subject, background=self.background)
        return text.replace("a orange", "an orange")


SCENES = tuple(
    Scene(shape, *pair) for shape in SHAPES for pair in itertools.permutations(COLOURS, 2)
)


def outline(shape: str) -> list[tuple[float, float]]:
    """The shape's corners within the square from -1 to 1, y pointing down."""
    turn = [math.tau * i / 90 for i in range(90)]
    match shape:
        case "square":
            return [(-0.85, -0.85), (0.85, -0.85), (0.85, 0.85), (-0.85, 0.85)]
        case "triangle":
            return [(0, -0.92), (1, 0.85), (-1, 0.85)]
        case "diamond":
            return [(0, -1), (0.85, 0), (0, 1), (-0.85, 0)]
        case "star":
            spokes = [(1.05 if i % 2 == 0 else 0.5, math.tau * i / 10) for i in range(10)]
            return [(r * math.sin(a), 0.08 - r * math.cos(a)) for r, a in spokes]
        case "heart":
            heights = [
                13 * math.cos(a) - 5 * math.cos(2 * a) - 2 * math.cos(3 * a) - math.cos(4 * a)
                for a in turn
            ]
            return [
                (math.sin(a) ** 3, -(h + 2.5) / 15.5) for a, h in zip(turn, heights, strict=True)
            ]
        case "cross":
            arm = [complex(-0.34, -0.34), complex(-0.34, -1), complex(0.34, -1)]
            return [((p * 1j**k).real, (p * 1j**k).imag) for k in range(4) for p in arm]
        case _:
            return [(math.cos(a), math.sin(a)) for a in turn]


def silhouette(shape: str, size: tuple[int, int], x: float, y: float, radius: float) -> Image.Image:
    """The shape's coverage of each pixel, antialiased."""
    scale = SUPERSAMPLING
    mask = Image.new("L", (size[0] * scale, size[1] * scale))
    layers = [(radius, 255), (radius * 0.55, 0)] if shape == "ring" else [(radius, 255)]
    for r, fill in layers:
        corners = [((x + u * r) * scale, (y + v * r) * scale) for u, v in outline(shape)]
        ImageDraw.Draw(mask).polygon(corners, fill=fill)
    return mask.reduce(scale)


def draw(
    scene: Scene, size: str, width: int, height: int, rng: random.Random, snapped: bool = False
) -> Image.Image:
    """`snapped` keeps to one radius for each size, and to nine places on the latents' grid."""
    radius = rng.uniform(*SIZES[size]) * min(width, height)
    x, y = (side / 2 + rng.uniform(-0.6, 0.6) * (side / 2 - radius - 4) for side in (width, height))
    if snapped:
        radius = sum(SIZES[size]) / 2 * min(width, height)
        x, y = (8 * (side // 16 + rng.randint(-1, 1)) for side in (width, height))
    picture = Image.new("RGB", (width, height), COLOURS[scene.background])
    picture.paste(COLOURS[scene.colour], mask=silhouette(scene.shape, picture.size, x, y, radius))
    return picture


def read(picture: Image.Image) -> Scene | None:
    """The scene that a picture shows, or None unless it is one clean shape in known colours."""
    pixels = np.asarray(picture.convert("RGB"), dtype=np.float32)
    distances = np.linalg.norm(pixels[:, :, None] - np.array(list(COLOURS.values())), axis=-1)
    nearest = distances.argmin(-1)
    border = np.concatenate([nearest[0], nearest[-1], nearest[:, 0], nearest[:, -1]])
    background = int(np.bincount(border).argmax())
    if (nearest == background).all():
        return None
    colour = int(np.bincount(nearest[nearest != background]).argmax())
    # Antialiased edges are a few percent of a picture; all else must be one of the two colours.
    if (distances[..., [colour, background]].min(-1) < 40).mean() < 0.93:
        return None
    mask = Image.fromarray(distances[..., colour] < distances[..., background])
    found = _fitted(mask)
    overlaps = {}
    for shape in SHAPES:
        ideal = _fitted(silhouette(shape, (128, 128), 64, 64, 56).point(lambda v: v > 127))
        overlaps[shape] = (found & ideal).sum() / (found | ideal).sum()
    best = max(SHAPES, key=overlaps.__getitem__)
    names = list(COLOURS)
    return Scene(best, names[colour], names[background]) if overlaps[best] > 0.85 else None


def _fitted(mask: Image.Image) -> np.ndarray:
    return np.asarray(mask.crop(mask.getbbox()).resize((64, 64), Image.Resampling.NEAREST)) > 0
