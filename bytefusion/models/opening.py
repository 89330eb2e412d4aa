"""Finds a model and what goes with it, and reads their configs. No weights are read."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from bytefusion.models import single
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.models.files import (
    CARD,
    INDEX,
    MODEL_FOLDERS,
    TOKENIZER_FOLDERS,
    network_files,
    pipeline_files,
    read_json,
    vae_files,
)
from bytefusion.models.header import Header
from bytefusion.models.kinds import BASE, CONTROLNET, REFINER, VAE
from bytefusion.models.markers import home_of, marked
from bytefusion.models.part import Part
from bytefusion.models.places import Folder, Wanted, locate, locate_folder
from bytefusion.models.scheduler_config import correct_scheduler_class, replace_config
from bytefusion.models.support import require_controlnet, require_supported, require_vae
from bytefusion.settings import BuildSettings, Place
from bytefusion.store import Store
from bytefusion.values import several

log = logging.getLogger(__name__)

Parts = dict[str, Part]

# A refiner's folders, and the names of its parts in a checkpoint.
_REFINER_PARTS = {
    "unet": "refiner",
    "text_encoder_2": "refiner_text_encoder",
    "tokenizer_2": "refiner_tokenizer",
    "scheduler": "refiner_scheduler",
}
_REFINER_NETWORKS = ("text_encoder_2", "unet")
_refiner_files = partial(pipeline_files, networks=_REFINER_NETWORKS, weighted=_REFINER_NETWORKS)
# The published refiner's noise levels. Its steps are always the base model's.
_REFINER_SCHEDULE = {
    "_class_name": "EulerDiscreteScheduler",
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "prediction_type": "epsilon",
}


def open_checkpoint(model: Place, settings: BuildSettings | None = None) -> Checkpoint:
    """`model` is `demo`, a key of ALIASES, a diffusers folder, a Hub id or a single file."""
    settings = settings or BuildSettings()
    store, spare = Store(settings.cache_dir), settings.model_config
    weighted = [name for name in MODEL_FOLDERS if name != "vae" or settings.vae is None]
    found = locate(model, Wanted("--model", [BASE], partial(pipeline_files, weighted=weighted)))
    if isinstance(found, Folder):
        name, root, folder = found.name, found.root, found
    else:
        wanted = Wanted("--model-config", [BASE], partial(pipeline_files, weighted=()))
        folder, spare = locate_folder(home_of(found) if spare is None else spare, wanted), None
        name, root = found.path.stem, found.path
    parts = {own: folder.part(own) for own in (*MODEL_FOLDERS, *TOKENIZER_FOLDERS, "scheduler")}
    _require_supported(folder.name, parts)
    scheduler = correct_scheduler_class(folder.name, parts["scheduler"], parts["vae"].config)
    if settings.prediction_type:
        overrides = {"prediction_type": settings.prediction_type}
        scheduler = replace_config(scheduler, {**scheduler.config, **overrides})
    parts["scheduler"] = scheduler
    if isinstance(found, Header):
        parts |= {own: single.network_in(found, own, parts[own].config, store) for own in weighted}
        parts["scheduler"] = marked(scheduler, found, settings.prediction_type)
        _require_supported(name, parts)
        single.warn_of_unread(found, MODEL_FOLDERS)
    zeros = {"unet"} if _zeros(folder.root) else set()
    if settings.vae is not None:
        parts["vae"] = _vae(settings.vae, parts["vae"], store)
    for index, place in enumerate(several(settings.controlnet), 1):
        parts["controlnet" + f"_{index}" * (index > 1)] = _controlnet(place, parts, store)
    if settings.refiner is not None:
        refiner = locate(settings.refiner, Wanted("--refiner", [REFINER], _refiner_files))
        own, reads_zeros = _refiner(refiner, spare, parts, store)
        _require_supported(str(settings.refiner), own)
        parts |= {_REFINER_PARTS[key]: own[key] for key in _REFINER_PARTS}
        zeros |= {"refiner"} if reads_zeros else set()
        spare = spare if isinstance(refiner, Folder) else None
    if spare is not None:
        log.warning("--model-config has no effect: neither --model nor --refiner is a single file.")
    card = read_json(folder.root / CARD) if CARD in folder.files else {}
    return Checkpoint(name, root, parts, frozenset(zeros), card)


def _vae(place: Place, replaced: Part, store: Store) -> Part:
    found = locate(place, Wanted("--vae", [VAE, BASE, REFINER], vae_files))
    if isinstance(found, Header):
        return single.vae_in(found, replaced.config, store)
    part = found.part(found.files[0].rpartition("/")[0])
    require_vae(str(place), part.config, replaced.config)
    return part


def _controlnet(place: Place, base: Parts, store: Store) -> Part:
    found = locate(place, Wanted("--controlnet", [CONTROLNET], network_files))
    unet = base["unet"].config
    part = single.controlnet_in(found, unet, store) if isinstance(found, Header) else found.part("")
    require_controlnet(str(place), part.config, unet, base["vae"].config)
    return part


def _refiner(
    found: Folder | Header, configs: Place | None, base: Parts, store: Store
) -> tuple[Parts, bool]:
    """Its parts by diffusers' folders, and whether it reads zeros for no negative prompt."""
    if isinstance(found, Folder):
        return {name: found.part(name) for name in _REFINER_PARTS}, _zeros(found.root)
    if configs is None:
        parts, zeros = {name: base[name] for name in ("text_encoder_2", "tokenizer_2")}, False
        parts["scheduler"] = Part(_REFINER_SCHEDULE, (), "scheduler")
        parts["unet"] = single.denoiser_like(found, "unet", base["unet"].config, store)
    else:
        option = "--model-config, here for the refiner's file,"
        folder = locate_folder(
            configs, Wanted(option, [REFINER], partial(_refiner_files, weighted=()))
        )
        parts, zeros = _refiner(folder, None, base, store)
        _require_supported(folder.name, parts)
        parts["unet"] = single.network_in(found, "unet", parts["unet"].config, store)
    encoder = parts["text_encoder_2"].config
    parts["text_encoder_2"] = single.network_in(found, "refiner_text_encoder", encoder, store)
    parts["scheduler"] = marked(parts["scheduler"], found)
    single.warn_of_unread(found, ["unet", "refiner_text_encoder", "vae"])
    return parts, zeros


def _require_supported(name: str, parts: Mapping[str, Part]) -> None:
    require_supported(name, {folder: part.config for folder, part in parts.items()})


def _zeros(root: Path) -> bool:
    return bool(read_json(root / INDEX).get("force_zeros_for_empty_prompt", True))
