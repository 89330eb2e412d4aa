"""LoRAs as a part of a checkpoint."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from numbers import Real
from pathlib import Path

from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.models.files import PICKLES
from bytefusion.models.kinds import OLDER
from bytefusion.models.lora_file import (
    Update,
    create_duplicate_error,
    read_lora,
    summarize_keys,
)
from bytefusion.models.lora_keys import NETWORKS, flatten_name, index_tensor_names
from bytefusion.models.part import Part
from bytefusion.models.stored import Stored
from bytefusion.models.tensor_names import get_unused_prefixes
from bytefusion.settings import Loras
from bytefusion.values import expanded, several

log = logging.getLogger(__name__)

Updates = Mapping[str, Update]  # by flattened tensor name

_USUAL_NAMES = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors")


def with_loras(checkpoint: Checkpoint, loras: Loras | None) -> Checkpoint:
    """Each LoRA is checked against the checkpoint, and put on the parts that it changes."""
    if not (asked := lora_entries(loras)):
        return checkpoint
    parts = dict(checkpoint.parts)
    matchers = {network: _LayerMatcher(network, parts[network]) for network in NETWORKS}
    embedding_files: dict[str, Path] = {}
    for path, weight in asked:
        lora = read_lora(path)
        _reject_older_model(path, lora.updates.get("unet", {}), matchers["unet"])
        has_effect = False
        for stated_network, updates in lora.updates.items():
            network = stated_network or _select_text_encoder(path, lora.updates, matchers)
            if all(update.is_zero for update in matchers[network].match(path, updates)):
                continue
            has_effect = True
            if weight:
                part = parts[network]
                parts[network] = replace(part, loras=(*part.loras, (path, weight)))
        if not has_effect:
            log.warning("%s has no effect, as every layer of it is zero or unused.", path)
        if lora.embedding_names:
            log.warning(
                "%s bundles textual inversion embeddings, which are not supported. The LoRA is "
                "applied, and a prompt that contains one of these names is rejected: %s.",
                path,
                ", ".join(map(repr, sorted(lora.embedding_names))),
            )
            embedding_files |= dict.fromkeys(lora.embedding_names, path)
    return replace(checkpoint, parts=parts, bundled_embeddings=embedding_files)


def reject_bundled_embeddings(checkpoint: Checkpoint, prompts: Iterable[str]) -> None:
    """Raise if a prompt names an embedding of a LoRA, which would be encoded as ordinary text."""
    for prompt, (name, path) in product(prompts, checkpoint.bundled_embeddings.items()):
        unescaped_prompt = prompt.replace("\\", "")
        if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", unescaped_prompt, re.IGNORECASE):
            raise BytefusionError(
                f"The prompt contains {name!r}, a textual inversion embedding that is bundled in "
                f"{path.name}. Embeddings are not supported. Remove {name!r} from the prompt."
            )


def lora_name(path: Path) -> str:
    return path.parent.name if path.name in _USUAL_NAMES else path.stem


def lora_entries(loras: Loras | None) -> list[tuple[Path, float]]:
    """Each one's file and weight."""
    items = several(loras)
    lone_pair = len(items) == 2 and isinstance(items[1], Real)
    return [_entry(item) for item in ([items] if lone_pair else items)]


def _entry(item: object) -> tuple[Path, float]:
    place, weight = item if isinstance(item, list | tuple) and len(item) == 2 else (item, 1.0)
    if not isinstance(place, str | os.PathLike) or place == "":
        raise BytefusionError(f"A LoRA is a path, or a path and a weight, not {item!r:.80}.")
    if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight):
        raise BytefusionError(f"The weight of {place} is {weight!r}. Give a number such as 0.8.")
    try:
        return _file_in(expanded(place).absolute()), float(weight)
    except OSError as error:
        raise BytefusionError(f"Cannot read the LoRA {place}: {error.strerror}.") from error


def _file_in(path: Path) -> Path:
    if path.is_dir():
        files = sorted(path.iterdir())
        safe = [file for file in files if file.suffix.lower() == ".safetensors"]
        usual = [file for file in safe if file.name in _USUAL_NAMES]
        found = usual or safe or [file for file in files if file.suffix.lower() in PICKLES][:1]
        if len(found) != 1:
            held = (
                summarize_keys([file.name for file in found]) if found else "no .safetensors file"
            )
            raise BytefusionError(f"The folder {path} holds {held}. Give --lora the file itself.")
        (path,) = found
    if not path.is_file():
        raise BytefusionError(
            f"There is no LoRA at {path}. Give --lora a .safetensors file on this machine, or the "
            "folder that holds one. In Python, a weight is given as (path, weight)."
        )
    if path.suffix.lower() in PICKLES:
        raise BytefusionError(
            f"{path} is a pickle, which can run code when it is read. Use its .safetensors form."
        )
    return path


class _LayerMatcher:
    """Finds the tensors of one network that a LoRA's updates are for."""

    def __init__(self, network: str, part: Part) -> None:
        self._network = network
        self.shapes = Stored(part).shapes
        self._index = index_tensor_names(self.shapes)
        self._unused_prefixes = tuple(map(flatten_name, get_unused_prefixes(network, part.config)))

    def find_mismatches(self, updates: Updates) -> dict[str, str]:
        """Return why each update does not fit, by its first key in the file."""
        mismatches = {}
        for flat_name, update in updates.items():
            if name := self._index.get(flat_name):
                if mismatch := update.describe_mismatch(self.shapes[name]):
                    mismatches[update.first_key] = f"Its {name} {mismatch}"
            elif not flat_name.startswith(self._unused_prefixes):
                mismatches[update.first_key] = f"It has no {flat_name}"
        return mismatches

    def match(self, path: Path, updates: Updates) -> list[Update]:
        """Return the `updates` whose tensors the network has. Raises if one does not fit."""
        if mismatches := self.find_mismatches(updates):
            raise BytefusionError(
                f"{path} has keys that match nothing in this model's {self._network}: "
                f"{summarize_keys([*mismatches])}. {mismatches[min(mismatches)]}. "
                "Use a LoRA that was trained for this kind of model."
            )
        matched: dict[str, Update] = {}
        for flat_name in sorted(updates.keys() & self._index.keys()):
            update = updates[flat_name]
            if (first := matched.setdefault(self._index[flat_name], update)) is not update:
                raise create_duplicate_error(path, first.first_key, update.first_key)
        return list(matched.values())


def _select_text_encoder(
    path: Path, updates: Mapping[str | None, Updates], matchers: Mapping[str, _LayerMatcher]
) -> str:
    """Return the text encoder that the keys without a network prefix fit best."""
    mismatch_counts = {
        network: len(matchers[network].find_mismatches(updates[None])) for network in NETWORKS[1:]
    }
    network = min(mismatch_counts, key=mismatch_counts.__getitem__)
    if not any(mismatch_counts.values()) or network in updates:
        keys = summarize_keys([update.first_key for update in updates[None].values()])
        raise BytefusionError(
            f"{path} does not say whether {keys} is for text_encoder or text_encoder_2. "
            "Save it with diffusers' save_lora_weights."
        )
    return network


def _reject_older_model(path: Path, updates: Updates, unet: _LayerMatcher) -> None:
    lora_widths = {
        update.factorization.shape[-1]
        for name, update in updates.items()
        if name.endswith("attn2_to_k_weight") and len(update.factorization.shape) == 2
    }
    model_widths = {
        shape[1] for name, shape in unet.shapes.items() if name.endswith("attn2.to_k.weight")
    }
    if older_widths := (lora_widths - model_widths) & OLDER.keys():
        raise BytefusionError(
            f"{path} is a LoRA for {OLDER[min(older_widths)]}: it reads prompts of width "
            f"{min(older_widths)}. Use one that was trained for SDXL."
        )
