"""The hashes that decide whether an output directory already has a row's image.

The request hash covers the files and the settings as they were given. It is in the image's name,
and is the same on every machine. The result hash covers what those settings resolve to on this
machine, so it is the same whether or not a default is spelled out. Release 0.1.0 named images by a
third hash, which omits the model's configuration.

Stored images are found by the request hash and by 0.1.0's, so the inputs of both must never change.
A new setting is safe, as only those that differ from their default are hashed.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from bytefusion.models.checkpoint import Checkpoint
from bytefusion.settings import BuildSettings
from bytefusion.store import Store, key_of
from bytefusion.values import expanded, several

_IN_CHECKPOINT = ("model_config", "vae", "refiner", "controlnet", "loras")
# These change an image by rounding at most, as building its engines again does.
_NO_EFFECT = ("device", "low_vram", "optimization_level", "cache_dir", "onnx_dir", "engine_dir")


@dataclass(frozen=True)
class ImageInputs:
    """What a row adds to the build. Files are given by their digests."""

    loras: list[list[Any]]  # the digests, and the weights
    options: Mapping[str, Any]
    prompt: str
    seed: int

    def compute_hash(self, build_hash: str) -> str:
        return key_of({"all": [build_hash, self.loras, self.options, self.prompt, self.seed]})


def get_explicit_settings(settings: BuildSettings) -> dict[str, Any]:
    """Return the settings that were given and that can change an image beyond the checkpoint."""
    return {
        field.name: getattr(settings, field.name)
        for field in fields(settings)
        if getattr(settings, field.name) != field.default
        and field.name not in (*_IN_CHECKPOINT, *_NO_EFFECT)
    }


def compute_build_hash(checkpoint: Checkpoint, settings: Mapping[str, Any], store: Store) -> str:
    """Hash the model, without LoRAs, and `settings`, independently of where their files are."""
    settings = dict(settings)
    if images_directory := settings.get("calibration_images"):
        settings["calibration_images"] = sorted(expanded(images_directory).glob("[!.]*"))
    # Unless a part is a diffusers directory, its config is not among its files.
    configs = {name: part.config for name, part in checkpoint.parts.items() if part.original}
    return key_of(
        {
            "files": compute_legacy_build_hash(checkpoint, settings, store),
            "configs": configs,
            "zero_negatives": sorted(checkpoint.zero_negatives),
            "calibration_prompts": checkpoint.card.get("calibration_prompts"),
        }
    )


def compute_legacy_build_hash(
    checkpoint: Checkpoint, settings: Mapping[str, Any], store: Store
) -> str:
    """Hash the model's files and `settings` as release 0.1.0 did."""

    def describe_value(value: object) -> object:
        if not isinstance(value, str | os.PathLike):
            return value
        path = expanded(value)
        return store.digest(path) if os.path.isfile(path) else str(value)  # noqa: PTH113

    values = {name: [*map(describe_value, several(value))] for name, value in settings.items()}
    parts = {name: [*map(store.digest, part.files)] for name, part in checkpoint.parts.items()}
    return key_of({"parts": parts, "settings": values})
