"""One engine to build or load."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from bytefusion.calibration.recipe import Recipe
from bytefusion.models.components import Component, Shapes, Tensors
from bytefusion.precision import Precision


@dataclass(frozen=True)
class Job:
    component: Component
    shapes: Shapes  # that it is tuned for when it is built, and called with once it is loaded
    floats: Precision  # of the layers that are not quantized
    onnx: Callable[[], Path]  # exports the file, if that has not been done
    scratch: Path  # a folder for what speeds up later builds
    stem: str = "engine"  # of its file's name, as the parts of a cut UNet share a folder
    recipe: Callable[[], Recipe | None] = lambda: None  # which `onnx` has already applied
    span: tuple[Shapes, Shapes] | None = None  # the smallest and the largest, if it is dynamic
    refittable: bool = False  # it is built without the LoRAs, and takes them as it is loaded
    plain: Callable[[], Path | None] = lambda: None  # the cached engine without LoRAs, if any
    optimization_level: int | None = None  # of the builder; None leaves it at its default

    def bounds(self, tensor: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tensor's smallest shape and its largest."""
        low, high = self.span or (self.shapes, self.shapes)
        return self.component.shape(tensor, low), self.component.shape(tensor, high)


def create_zero_inputs(component: Component, shapes: Shapes) -> Tensors:
    return {
        name: torch.zeros(component.shape(name, shapes), dtype=component.dtype(name))
        for name in component.inputs
    }
