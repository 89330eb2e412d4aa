"""One network, tokenizer or scheduler of a model, wherever it is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class View(NamedTuple):
    """Where a tensor lies within the one that a file holds under `key`."""

    key: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Part:
    config: Mapping[str, Any]  # empty for a tokenizer
    files: tuple[Path, ...]  # all that it is read from
    # Unless it is a plain diffusers folder, what to take from the files. They may then hold
    # other networks too, and the config need not be in them.
    original: str | None = None
    loras: tuple[tuple[Path, float], ...] = ()  # those that change it, with their weights
    # By diffusers' normalized names, where the file has the original Stable Diffusion ones.
    views: Mapping[str, View] | None = field(default=None, repr=False)

    @property
    def weight_files(self) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() == ".safetensors"]
