"""Reads and validates one LoRA file, as the updates that it makes to each tensor."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bytefusion.errors import BytefusionError
from bytefusion.models.files import read_json
from bytefusion.models.lora_factorizations import Factorization, Shape, create_factorization
from bytefusion.models.lora_keys import (
    NETWORKS,
    PEFT_PREFIX,
    LoraKey,
    parse_embedding_name,
    parse_lora_key,
)
from bytefusion.models.stored import open_tensors

PEFT_CONFIG = "adapter_config.json"
_METADATA = "lora_adapter_metadata"
_MERGE_ADVICE = "Merge it into the checkpoint with the tool that trained it."
_SDXL_ADVICE = "Use a LoRA that was trained for SDXL."
# A key pattern that identifies an unsupported file, and the rest of the error message.
_UNSUPPORTED_KEYS = {
    r"(double|single)_(transformer_)?blocks": f"a LoRA for FLUX. {_SDXL_ADVICE}",
    r"^(lora_)?transformer[._]": f"a LoRA for a transformer model, such as FLUX. {_SDXL_ADVICE}",
    r"^(model\.diffusion_model\.(input_blocks\.0\.0|out\.2)|conv_in)\.weight$": (
        "a whole checkpoint, not a LoRA. Give it to --model."
    ),
    r"\.lambda_layer$": "a T-LoRA, whose update depends on the timestep and cannot be merged.",
    r"\.b?oft_R\b": f"an OFTv2 or PEFT-style BOFT adapter, which is unsupported. {_MERGE_ADVICE}",
}
# PEFT's initializations that also change the model's own weights, which the file does not record.
_BASE_CHANGING_INITIALIZATIONS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MAGNITUDE_ROLES = ("magnitude", "dora_scale")
_SCALAR_ROLES = ("alpha", "on_input")

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Magnitude:
    """DoRA's norm for each index of one axis of the updated weight."""

    role: str
    axis: int
    size: int


@dataclass(frozen=True)
class Update:
    """Adds `scale` times a factorized difference to a tensor, and then applies any `magnitude`."""

    keys: Mapping[str, str]  # of the file, by role
    factorization: Factorization
    scale: float
    magnitude: Magnitude | None
    is_zero: bool  # as in a layer that was never trained

    @property
    def first_key(self) -> str:
        return min(self.keys[role] for role in self.factorization.roles)

    def describe_mismatch(self, shape: Shape) -> str | None:
        """Return why it cannot update a tensor of `shape`, or None if it can."""
        if not self.factorization.matches_shape(shape):
            return f"is {[*shape]}, not {[*self.factorization.shape]}"
        magnitude = self.magnitude
        if magnitude and (len(shape) < 2 or shape[magnitude.axis] != magnitude.size):
            return (
                f"is {[*shape]}, and {self.keys[magnitude.role]} has {magnitude.size} norms for "
                f"axis {magnitude.axis}"
            )
        return None

    def add_to(self, merged: Tensor, base: Tensor, file: Any, weight: float) -> None:
        """`merged` is contiguous and in FP32, and `base` is the checkpoint's own tensor."""

        def load_tensor(role: str) -> Tensor:
            tensor: Tensor = file.get_tensor(self.keys[role])
            return tensor.to(merged.device, torch.float32)

        if self.magnitude is None:
            matrix = merged.view(len(merged), -1)
            self.factorization.accumulate(matrix, base, load_tensor, weight * self.scale)
            return
        updated = base.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        self.factorization.accumulate(updated.view(len(base), -1), base, load_tensor, self.scale)
        other_axes = [axis for axis in range(base.ndim) if axis != self.magnitude.axis]
        norms = torch.linalg.vector_norm(updated, dim=other_axes, keepdim=True)
        updated *= load_tensor(self.magnitude.role).reshape(norms.shape) / norms.clamp(min=1e-12)
        merged.add_(updated.sub_(base), alpha=weight)


@dataclass(frozen=True)
class LoraFile:
    # By network, as in LoraKey, and then by the tensor's flattened name.
    updates: Mapping[str | None, Mapping[str, Update]]
    embedding_names: frozenset[str]  # the trigger words of bundled textual inversions


def lora_sources(path: Path) -> list[Path]:
    """All that a LoRA is read from."""
    return [path, *filter(Path.is_file, [path.with_name(PEFT_CONFIG)])]


def read_lora(path: Path) -> LoraFile:
    """Return the file's validated contents. No tensor is kept in memory."""
    stats = (source.stat() for source in lora_sources(path))
    return _read_lora(path, tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats))


def summarize_keys(keys: Sequence[str]) -> str:
    return min(keys) if len(keys) == 1 else f"{min(keys)} and {len(keys) - 1} more"


@lru_cache(maxsize=32)
def _read_lora(path: Path, _file_state: object) -> LoraFile:
    with open_tensors(path) as file:
        file_keys = file.keys()
        _reject_unsupported(path, file_keys)
        layers = _group_keys(path, file_keys)
        configs = _read_peft_configs(path, file)
        updates: dict[str | None, dict[str, Update]] = {}
        for (network, name), (peft_module, keys) in layers.items():
            update = _create_update(path, file, keys, peft_module, configs[network])
            updates.setdefault(network, {})[name] = update
    return LoraFile(updates, frozenset(filter(None, map(parse_embedding_name, file_keys))))


def _reject_unsupported(path: Path, file_keys: Sequence[str]) -> None:
    for pattern, description in _UNSUPPORTED_KEYS.items():
        if key := next(filter(re.compile(pattern).search, file_keys), None):
            raise BytefusionError(f"{path} holds {key}, so it is {description}")


def _group_keys(
    path: Path, file_keys: Sequence[str]
) -> dict[tuple[str | None, str], tuple[str, dict[str, str]]]:
    """Return the PEFT module name and the keys by role, by network and flattened tensor name."""
    key_set = set(file_keys)
    parsed_keys: dict[str, LoraKey] = {}
    unknown_keys = []
    for key in file_keys:
        if parse_embedding_name(key):
            continue
        if parsed := parse_lora_key(key, key_set):
            parsed_keys[key] = parsed
        else:
            unknown_keys.append(key)
    if not parsed_keys:
        raise BytefusionError(
            f"{path} is not a LoRA: it holds "
            f"{summarize_keys(file_keys) if file_keys else 'no tensors'}. "
            "Give --lora a file from diffusers, PEFT, kohya, OneTrainer, ComfyUI or LyCORIS."
        )
    if unknown_keys:
        raise BytefusionError(
            f"{path} has keys that match nothing: {summarize_keys(unknown_keys)}. They belong to "
            f"no supported factorization. {_MERGE_ADVICE}"
        )
    layers: dict[tuple[str | None, str], tuple[str, dict[str, str]]] = {}
    for key, parsed in parsed_keys.items():
        parameter = "bias" if parsed.role == "bias_diff" else "weight"
        name = f"{parsed.module}_{parameter}"
        _, keys = layers.setdefault((parsed.network, name), (parsed.peft_module, {}))
        if keys.setdefault(parsed.role, key) != key:
            raise create_duplicate_error(path, keys[parsed.role], key)
    return layers


def create_duplicate_error(path: Path, first_key: str, second_key: str) -> BytefusionError:
    return BytefusionError(
        f"{path} updates one layer twice, as {first_key} and {second_key}. Save it again."
    )


def _read_peft_configs(path: Path, file: Any) -> dict[str | None, Config]:
    """Return PEFT's settings for each network, from the file's metadata or from beside it."""
    if header := (file.metadata() or {}).get(_METADATA):
        try:
            settings = {**json.loads(header)}
        except (ValueError, TypeError) as error:
            raise BytefusionError(
                f"{path} has a damaged {_METADATA} ({error}). Save it again."
            ) from error
    elif any(PEFT_PREFIX in key for key in file.keys()):  # noqa: SIM118 (not a dict)
        if not (config_path := path.with_name(PEFT_CONFIG)).is_file():
            raise BytefusionError(
                f"{path} was saved by PEFT, which keeps its alpha in {PEFT_CONFIG}. "
                "Put that file beside it."
            )
        settings = read_json(config_path)
    else:
        settings = {}
    configs: dict[str | None, Config] = {}
    for network in (None, *NETWORKS):
        configs[network] = settings | {
            key.removeprefix(f"{network}."): value for key, value in settings.items()
        }
        initialization = str(configs[network].get("init_lora_weights"))
        if initialization.startswith(_BASE_CHANGING_INITIALIZATIONS):
            raise BytefusionError(
                f"{path} was trained from a {initialization} start, which changes the model's own "
                "weights. Save it with PEFT's path_initial_model_for_weight_conversion."
            )
    return configs


def _create_update(
    path: Path, file: Any, keys: Mapping[str, str], peft_module: str, config: Config
) -> Update:
    tensors: dict[str, Tensor] = {role: file.get_tensor(key) for role, key in keys.items()}
    zero_roles = set()
    for role, tensor in tensors.items():
        amax = tensor.float().abs().max().item() if tensor.numel() else 0
        if not math.isfinite(amax):
            raise BytefusionError(
                f"{keys[role]} in {path} holds NaN or infinity. Use an earlier save of it."
            )
        if amax == 0:
            zero_roles.add(role)
    try:
        factorization, magnitude = _parse_layer(tensors)
    except KeyError as error:
        raise BytefusionError(
            f"{path} has {summarize_keys([*keys.values()])}, but not that layer's "
            f"{error.args[0]} matrix. Download or save it again."
        ) from error
    except ValueError as error:
        listing = ", ".join(
            f"{keys[role]} is {x.dtype} {[*x.shape]}" for role, x in tensors.items()
        )
        raise BytefusionError(
            f"{path} has a layer that is not a valid factorization ({error}): {listing}."
        ) from error
    if "alpha" not in tensors:
        scale = _get_peft_scale(path, peft_module, config, factorization.rank)
    elif factorization.rank:
        scale = tensors["alpha"].item() / factorization.rank
    else:
        scale = 1
    is_zero = magnitude is None and (scale == 0 or factorization.is_zero(zero_roles))
    return Update(keys, factorization, scale, magnitude, is_zero)


def _parse_layer(tensors: Mapping[str, Tensor]) -> tuple[Factorization, Magnitude | None]:
    """Raises KeyError for a missing role, and ValueError for tensors that do not fit together."""
    for role, tensor in tensors.items():
        if role in _SCALAR_ROLES:
            if tensor.numel() != 1:
                raise ValueError(f"{role} is not a scalar")
        elif not (tensor.is_floating_point() and tensor.numel()):
            raise ValueError(f"{role} holds no floating-point values")
    shapes = {role: tuple(tensor.shape) for role, tensor in tensors.items()}
    scalars = {role: tensors[role].item() for role in _SCALAR_ROLES if role in tensors}
    factorization = create_factorization(shapes, scalars)
    extra_roles = tensors.keys() - factorization.roles - {"alpha"}
    if not extra_roles:
        return factorization, None
    role = min(extra_roles)
    if len(extra_roles) > 1 or role not in _MAGNITUDE_ROLES:
        raise ValueError("it mixes factorizations")
    # A leading 1 marks the input axis in dora_scale. PEFT's magnitude of a convolution has that
    # shape too, but is always for the outputs.
    is_per_input = role == "dora_scale" and len(shapes[role]) > 1 and shapes[role][0] == 1
    return factorization, Magnitude(role, int(is_per_input), tensors[role].numel())


def _get_peft_scale(path: Path, module: str, config: Config, rank: int | None) -> float:
    """Return the scale by PEFT's rules, which is 1 if `config` has no alpha."""

    def get_setting(pattern_key: str, default: Any) -> Any:
        for pattern, value in (config.get(pattern_key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return default

    try:
        # PEFT scales a LoKr of two whole matrices by the configured rank, which no shape shows.
        rank = rank or get_setting("rank_pattern", config.get("r", 1))
        alpha = get_setting("alpha_pattern", config.get("lora_alpha", config.get("alpha", rank)))
        if not math.isfinite(alpha):
            raise ValueError(alpha)
        return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    except (AttributeError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise BytefusionError(
            f"The lora_alpha or alpha_pattern of {path} is not valid ({error}). Save it again."
        ) from error
