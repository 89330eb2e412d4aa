"""Tells whether a module has changed, cheaply enough to ask at every step."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

_DATA: Any = Tensor.data
_TABLES = ("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")


class Counted(nn.Parameter):
    """Its version also counts edits through `.data`, which PEFT and textual inversion make."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # A move or an exact cast is no edit, and an FP16 pipeline casts its VAE at every call.
        if value is not self and not _same_values(self.detach(), value):
            torch.autograd.graph.increment_version(self)
        _DATA.__set__(self, value)


class Stamp:
    """A module's layers, their attributes and the versions of their weights, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = list(module.modules())
        self._tables: list[dict[str, Any]] = []
        for layer in self._layers:
            _count_edits(layer)
            own = vars(layer)
            self._tables += [own, *(own[name] for name in _TABLES)]
            if isinstance(own.get("scaling"), dict):  # the weights of a layer's LoRAs
                self._tables.append(own["scaling"])
        self._weights = list(module.parameters())
        self._objects, self._versions = self._read()

    def holds(self) -> bool:
        objects, versions = self._read()
        alike = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        return alike and versions == self._versions

    def _read(self) -> tuple[list[object], list[int]]:
        values = chain.from_iterable(map(dict.values, filter(None, self._tables)))
        versions = map(attrgetter("_version"), self._weights)
        return [*map(type, self._layers), *values], [*versions]


def _count_edits(layer: nn.Module) -> None:
    for name, weight in layer._parameters.items():
        if weight is not None and type(weight) in (nn.Parameter, Counted):
            if weight.is_inference():  # it has no version
                weight = layer._parameters[name] = nn.Parameter(weight.detach().clone(), False)
            weight.__class__ = Counted


def _same_values(old: Tensor, new: Tensor) -> bool:
    if old.is_meta or new.is_meta:
        return False
    wide = torch.float32
    return torch.equal(old.to(wide), new.detach().to(old.device, wide))
