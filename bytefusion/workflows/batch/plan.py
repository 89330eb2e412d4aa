"""Turns rows into the images that they ask for, each named by all that decides it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.models.lora import lora_entries, reject_bundled_embeddings, with_loras
from bytefusion.models.lora_file import lora_sources
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.tokens import Tokenizers, chunks_of
from bytefusion.pipelines.canvas import controls_of
from bytefusion.pipelines.schedulers import legs_of
from bytefusion.pipelines.stages import Stages
from bytefusion.reports.png import stem_of
from bytefusion.settings import BuildSettings, ImageSettings, Place
from bytefusion.store import Store, key_of
from bytefusion.values import number, several
from bytefusion.workflows.batch.cells import REALS, settings_of
from bytefusion.workflows.batch.defaults import DefaultResolver
from bytefusion.workflows.batch.identity import (
    ImageInputs,
    compute_build_hash,
    compute_legacy_build_hash,
    get_explicit_settings,
)

LoraSet = tuple[tuple[Path, float], ...]

_EDITING = ("mask", "strength")
PICTURES = ("input_image", "mask", "control_image")
_UNSET = {own.name: own.default for own in fields(ImageSettings)}


@dataclass(frozen=True)
class Setup:
    """What rows have in common if they can be denoised together."""

    group: str  # the same for those that the same engines draw, and sorted by LoRAs
    loras: LoraSet
    options: Mapping[str, Any]
    files: Mapping[str, str]  # the digests of the LoRAs and the pictures


@dataclass(frozen=True)
class Wanted:
    name: str  # of its file
    prompt: str
    seed: int


@dataclass(frozen=True)
class Task:
    setup: Setup
    images: tuple[Wanted, ...]


@dataclass(frozen=True)
class PlannedImage:
    """A row's image. The hashes are explained in `identity`."""

    setup: Setup
    prompt: str
    seed: int
    request_hash: str
    result_hash: str
    compute_legacy_hashes: Callable[[], list[str]]  # deferred, as it may import every backend

    def format_stem(self, image_hash: str) -> str:
        return f"{stem_of(self.prompt, self.seed)}-{image_hash[:10]}"


class Planner:
    """`stages` is None if the machine that reads the rows is not one that generates them."""

    def __init__(
        self,
        model: Place,
        settings: BuildSettings,
        defaults: Mapping[str, Any],
        folder: Path,
        stages: Stages | None,
    ) -> None:
        self._checkpoint, self._store = open_checkpoint(model, settings), Store(settings.cache_dir)
        self._tokenizers = Tokenizers(self._checkpoint, self._store)
        self._defaults = {name: own for name, own in defaults.items() if name not in _EDITING}
        self._editing = {name: own for name, own in defaults.items() if name in _EDITING}
        self._folder, self.unused = folder, set(self._editing)  # until a row has a picture
        self._loras = tuple(lora_entries(settings.loras))
        self._digest = lru_cache(1024)(self._store.digest)
        self._apply_loras = lru_cache(1024)(partial(with_loras, self._checkpoint))
        self._apply_loras(self._loras)
        self.usual = self._checkpoint.image_settings(**self._defaults)
        number("--strength", defaults.get("strength"), 0, 1)
        self._settings = settings
        self._resolver = DefaultResolver(model, self._checkpoint, settings, stages)
        self._build_hashes: dict[str, str] = {}
        self.build_hash = self._hash_build(compute_build_hash, get_explicit_settings(settings))

    def plan_image(self, cells: Mapping[str, Any], index: int) -> PlannedImage:
        """`index` is the number of rows above, which is added to the default seed."""
        own = settings_of(cells, self._folder)
        prompt, seed = own.pop("prompt"), own.pop("seed", self.usual.seed + index)
        loras = (*self._loras, *lora_entries(own.pop("lora", None)))
        checkpoint = self._apply_loras(loras)
        if "input_image" in own or "input_image" in self._defaults:
            own, self.unused = self._editing | own, set()
        image = self._checkpoint.image_settings(**{**self._defaults, **own, "seed": seed})
        for check in (legs_of, controls_of):
            check(self._checkpoint, image)
        texts = [self._tokenizers(prompt, image.prompt_2)]
        negative = self._tokenizers.negative(image.negative_prompt, image.negative_prompt_2)
        other_prompts = image.prompt_2, image.negative_prompt, image.negative_prompt_2
        reject_bundled_embeddings(checkpoint, [prompt, *filter(None, other_prompts)])
        chunks = chunks_of(*texts, negative if image.guided else {})

        options = _get_explicit_options(image)
        sources = [str(source) for path, _ in loras for source in lora_sources(path)]
        paths = [*sources, *(path for name in PICTURES for path in several(options.get(name)))]
        try:
            files = {path: self._digest(Path(path)) for path in paths}
        except OSError as error:
            raise BytefusionError(f"Cannot read {error.filename}: {error.strerror}.") from error

        weights: list[list[Any]] = [[*map(files.get, sources)], [weight for _, weight in loras]]
        shape = image.width, image.height, image.guided, chunks, image.input_image is not None
        group = f"{key_of({'loras': weights}) if loras else ''} {shape}"

        normalized = self._resolver.normalize_image(image)
        if image.prompt_2 in ("", prompt):
            normalized = replace(normalized, prompt_2=None)
        inputs = ImageInputs(weights, _get_hashed_options(image, files), prompt, seed)
        normalized_inputs = replace(inputs, options=_get_hashed_options(normalized, files))
        effective_settings = self._resolver.get_effective_settings(image)
        resolved_settings = effective_settings | {"backend": self._resolver.describe_backend(image)}
        return PlannedImage(
            Setup(group, loras, options, files),
            prompt,
            seed,
            inputs.compute_hash(self.build_hash),
            normalized_inputs.compute_hash(self._hash_build(compute_build_hash, resolved_settings)),
            partial(self._compute_legacy_hashes, [inputs, normalized_inputs], effective_settings),
        )

    def _compute_legacy_hashes(
        self, spellings: list[ImageInputs], effective_settings: Mapping[str, Any]
    ) -> list[str]:
        """Return 0.1.0's hashes of the image, first as it is spelled and then without defaults."""
        with_backend = {**effective_settings, "backend": self._settings.backend}
        settings_spellings = [get_explicit_settings(self._settings), with_backend]
        if self._resolver.has_default_backend:
            settings_spellings.append(dict(effective_settings))
        return [
            inputs.compute_hash(self._hash_build(compute_legacy_build_hash, settings))
            for settings in settings_spellings
            for inputs in spellings
        ]

    def _hash_build(self, compute_hash: Callable[..., str], settings: Mapping[str, Any]) -> str:
        """Memoized, as it reads the model's files and few rows differ in their settings."""
        key = f"{compute_hash.__name__} {settings!r}"
        if key not in self._build_hashes:
            self._build_hashes[key] = compute_hash(self._checkpoint, settings, self._store)
        return self._build_hashes[key]


def _get_explicit_options(image: ImageSettings) -> dict[str, Any]:
    """Return the options except the seed and those left unset, so a new one changes no hash."""
    options = image.as_json()
    options |= {name: float(options[name]) for name in REALS if options[name] is not None}
    return {
        name: value for name, value in options.items() if name != "seed" and value != _UNSET[name]
    }


def _get_hashed_options(image: ImageSettings, digests: Mapping[str, str]) -> dict[str, Any]:
    options = _get_explicit_options(image)
    for name in PICTURES:
        options[name] = [digests[path] for path in several(options.get(name))]
    options.pop("batch_size", None)  # so that a run that ran out of memory can resume with less
    return options
