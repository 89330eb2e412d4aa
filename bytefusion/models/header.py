"""What a safetensors file says of itself before any weight is read."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from bytefusion.models.files import create_quantized_error
from bytefusion.models.stored import open_tensors
from bytefusion.models.tensor_names import group_aliases, normalize_checkpoint_key

log = logging.getLogger(__name__)

_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
_SCALES = re.compile(r"(scaled_fp8|\.scale_weight|\.weight_scale|\.absmax|\.comfy_quant)$")
_MODELOPT_QUANTIZER = re.compile(r"_quantizer\._(amax|pre_quant_scale|scale)$")


@dataclass(frozen=True)
class Header:
    """Its mappings are by normalized key. `stored_keys` has the file's own, preferred first."""

    path: Path
    shapes: Mapping[str, tuple[int, ...]]
    dtypes: Mapping[str, str]
    metadata: Mapping[str, str]
    stored_keys: Mapping[str, Sequence[str]]

    def holds(self, prefix: str | tuple[str, ...]) -> bool:
        return any(key.startswith(prefix) for key in self.shapes)

    def require_floats(self) -> None:
        for key, dtype in self.dtypes.items():
            if _MODELOPT_QUANTIZER.search(key):
                raise create_quantized_error(self.path, f"it holds ModelOpt's {key}")
            if _SCALES.search(key) or (key.endswith("weight") and dtype not in _FLOATS):
                raise create_quantized_error(self.path, f"it holds {key} in {dtype}")

    def warn_of_conflicting_aliases(self) -> None:
        duplicates = [keys for keys in self.stored_keys.values() if len(keys) > 1]
        if not duplicates:
            return
        with open_tensors(self.path) as file:
            for key, *aliases in duplicates:
                for alias in aliases:
                    if not has_equal_values(file.get_tensor(key), file.get_tensor(alias)):
                        warn_of_conflict(self.path, key, alias)
                        return


def read_header(path: Path) -> Header:
    with open_tensors(path) as file:
        stored_keys = group_aliases(file.keys(), normalize_checkpoint_key)
        slices = {key: file.get_slice(aliases[0]) for key, aliases in stored_keys.items()}
        shapes = {key: tuple(tensor.get_shape()) for key, tensor in slices.items()}
        dtypes = {key: tensor.get_dtype() for key, tensor in slices.items()}
        return Header(path, shapes, dtypes, file.metadata() or {}, stored_keys)


def has_equal_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare in FP16, as two copies of a tensor may be stored in different precisions."""
    return torch.equal(first.half().flatten(), second.half().flatten())


def warn_of_conflict(path: Path, key: str, alias: str) -> None:
    log.warning(
        "%s stores one tensor as both %s and %s, with different values. The first is used.",
        *(path, key, alias),
    )
