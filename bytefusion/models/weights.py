"""One network's tensors as it is built, read on demand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bytefusion.errors import BytefusionError
from bytefusion.models.lora_file import Update, read_lora
from bytefusion.models.lora_keys import index_tensor_names
from bytefusion.models.part import Part
from bytefusion.models.stored import Stored, open_tensors
from bytefusion.models.tensor_names import (
    GUIDANCE_PROJECTION,
    get_unused_prefixes,
    normalize_tensor_name,
)

# Parts of CLIP that some tools save, and that no SDXL pipeline reads.
_UNUSED = ("position_ids", "logit_scale", "text_projection.weight")


class Weights:
    """`network` is the part's name in the checkpoint, by which LoRAs address it."""

    def __init__(
        self, part: Part, divisors: Mapping[str, int] | None = None, network: str = "unet"
    ) -> None:
        self._stored, self._divisors = Stored(part), divisors or {}
        self.shapes = self._stored.shapes
        self._unused_prefixes = get_unused_prefixes(network, part.config)
        self._config = part.config
        self._missing_shapes: dict[str, tuple[int, ...]] = {}  # of unused layers; read as zeros
        self._updates: dict[str, list[tuple[Update, Any, float]]] = {}
        index = index_tensor_names(self.shapes) if part.loras else {}
        for path, weight in part.loras:
            updates, file = read_lora(path).updates, open_tensors(path)
            for flat_name, update in (updates.get(network) or updates[None]).items():
                if flat_name in index and not update.is_zero:
                    self._updates.setdefault(index[flat_name], []).append((update, file, weight))

    def __getitem__(self, name: str) -> Tensor:
        key = normalize_tensor_name(name)
        if key in self._missing_shapes:
            return torch.zeros(self._missing_shapes[key])
        stored = self._vectors[key].clone() if key in self._vectors else self._stored[key]
        return self.merged(name, self._divided(name, stored))

    def has_updates(self, name: str) -> bool:
        """Return whether a LoRA changes the tensor `name`."""
        return normalize_tensor_name(name) in self._updates

    def changed(self, name: str) -> bool:
        """Whether a LoRA changes the weight or the bias of the layer that has the tensor `name`."""
        layer = name.rpartition(".")[0]
        return self.has_updates(f"{layer}.weight") or self.has_updates(f"{layer}.bias")

    def merged(self, name: str, base: Tensor) -> Tensor:
        """`base` with the LoRAs in, on its device: a copy in FP32, if any changes it."""
        if not self.has_updates(name):
            return base
        merged = base.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for update, file, weight in self._updates[normalize_tensor_name(name)]:
            update.add_to(merged, base, file, weight)
        return merged

    def mapped(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Without the LoRAs, which would make them all take memory. Each still needs `merged`."""
        keys = {name: normalize_tensor_name(name) for name in names}
        stored_keys = [key for key in keys.values() if key not in self._missing_shapes]
        tensors = dict(zip(stored_keys, self._stored.mapped(stored_keys), strict=True))
        return {
            name: self._divided(name, tensors[key]) if key in tensors else self[name]
            for name, key in keys.items()
        }

    def require(self, expected: Mapping[str, Tensor]) -> None:
        """Reject weights other than the `expected` state dict's. Unused layers may be missing."""
        expected_shapes = {normalize_tensor_name(n): tuple(x.shape) for n, x in expected.items()}
        if guidance_size := self._config.get("time_cond_proj_dim"):  # applied outside the module
            time_size = self._config["block_out_channels"][0]
            expected_shapes[GUIDANCE_PROJECTION] = time_size, guidance_size
        for name in sorted(expected_shapes.keys() | self.shapes.keys()):
            actual_shape, shape = self.shapes.get(name), expected_shapes.get(name)
            if actual_shape == shape or (shape is None and name.endswith(_UNUSED)):
                continue
            if actual_shape is None and name.startswith(self._unused_prefixes):
                self._missing_shapes[name] = expected_shapes[name]
                continue
            is_single_file = self._stored.place.is_file()
            raise BytefusionError(
                f"The weights in {self._stored.place} do not fit its config.json: {name} is "
                f"{'missing' if actual_shape is None else list(actual_shape)}, where the config "
                f"calls for {'no such tensor' if shape is None else list(shape)}."
                + (" Give --model-config this model's own configs." if is_single_file else "")
            )

    @cached_property
    def _vectors(self) -> dict[str, Tensor]:
        """Read together, as they are half of the tensors, and each read parses a file's header."""
        names = [name for name, shape in self.shapes.items() if len(shape) == 1]
        return {n: x.clone() for n, x in zip(names, self._stored.mapped(names), strict=True)}

    def _divided(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.float() / self._divisors[name] if name in self._divisors else tensor
