"""A checkpoint on a back end: each component's precision, and the measurements that it needs."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from bytefusion.calibration import statistics
from bytefusion.calibration.effort import effort_for, is_large
from bytefusion.calibration.levels import level_of
from bytefusion.calibration.prompts import fingerprint
from bytefusion.calibration.recipe import Recipe, plan
from bytefusion.calibration.statistics import Statistics
from bytefusion.engines import registry
from bytefusion.errors import BytefusionError, blaming
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.models.components import DENOISERS, Component, components_of
from bytefusion.models.lora import with_loras
from bytefusion.models.lora_file import lora_sources
from bytefusion.models.modules import skeleton
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.part import Part
from bytefusion.models.rescale import PROBE_SIDE, divisor_for
from bytefusion.models.tokens import TEXT_ENCODERS, Tokenizers
from bytefusion.pipelines import vae
from bytefusion.pipelines.calibrate import Calibration, cast_for
from bytefusion.pipelines.timing import SetupClock
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings, Loras, Place
from bytefusion.store import Json, Store, key_of
from bytefusion.values import expanded, several

log = logging.getLogger(__name__)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class MeasuredModel:
    """All that is the same at every shape. Each measurement is made once, and cached."""

    def __init__(
        self, model: Place, settings: BuildSettings, building: bool, running: bool
    ) -> None:
        self.settings, self.clock = settings, SetupClock()
        if settings.refit and settings.calibrate_loras and settings.level:
            raise BytefusionError(
                "--refit keeps one engine for all LoRAs, and --calibrate-loras needs a new one for "
                "each set. Leave one of them out."
            )
        self.backend_name, self.backend = registry.choose(settings, building, running)
        self._plain = open_checkpoint(model, settings)
        self.store = Store(settings.cache_dir, settings.onnx_dir, settings.engine_dir)
        self._recipes: dict[str, Recipe] = {}
        self._digests: dict[Path, str] = {}
        self._take(self._plain, settings, {}, self._recipes)
        self.set_loras(settings.loras)
        self._reject_unused_calibration_options()
        self.effort = effort_for(self.checkpoint, settings, self.backend.device.type == "cuda")
        if self.effort.images and not (self._plain.controlnets or self._plain.inpaints):
            log.warning("--calibration-images serve only ControlNets and inpainting UNets.")
        if settings.edits and settings.edits.patterns:  # refuses a wrong one before calibrating
            modules = skeleton(self.components["unet"])[0].named_modules()
            settings.edits.overrides([name for name, _ in modules if level_of(name)])

    def set_loras(self, loras: Loras | None) -> None:
        """If they are refused, nothing changes. A file that was saved again is read again."""
        checkpoint = with_loras(self._plain, loras)
        paths = {path for part in checkpoint.parts.values() for path, _ in part.loras}
        digests = {path: self._lora_digest(path) for path in paths}
        settings = self.settings
        if loras is not settings.loras:
            settings = replace(settings, loras=loras)
        self._before = self.checkpoint, self.settings, self._lora_digests, self._recipes
        self._take(checkpoint, settings, digests, {} if settings.calibrate_loras else self._recipes)

    def undo_loras(self) -> None:
        """Take back the last `set_loras`."""
        self._take(*self._before)

    def variant(self, name: str) -> str | None:
        """Tells apart what different LoRAs make of a component. None if they leave it alone."""
        folders = [self.components[name].folder]
        if self.settings.calibrate_loras and name in self.denoisers and self.settings.level:
            folders = list(self.checkpoint.parts)  # its statistics follow them all
        parts = {folder: self.checkpoint.parts[folder] for folder in folders}
        loras = {
            folder: [(self._lora_digests[path], weight) for path, weight in part.loras]
            for folder, part in parts.items()
            if part.loras
        }
        return key_of(loras) if loras else None

    @property
    def denoisers(self) -> list[str]:
        return [name for name, own in self.components.items() if own.kind in DENOISERS]

    @cached_property
    def tokenizers(self) -> Tokenizers:
        return Tokenizers(self.checkpoint, self.store)

    def floats(self, name: str) -> Precision:
        """The precision of a component's layers that are not quantized."""
        own = self.settings.vae_asked if self.components[name].folder == "vae" else None
        choices = own, self.settings.asked, self.settings.floats_asked
        asked = (p for p in choices if p and not p.quantized)
        return next(asked, None) or registry.native_float(self.backend)

    def precision(self, name: str) -> Precision:
        kinds = dict.fromkeys(DENOISERS, self.settings.asked) | {"vae_decoder": self._decoder_asked}
        asked = kinds.get(self.components[name].kind)
        return asked if asked and asked.quantized else self.floats(name)

    def label(self, name: str) -> str:
        return registry.precision_label(self.backend, self.precision(name))

    def warn_of_emulation(self) -> None:
        if (precision := self.precision("unet")) not in self.backend.native():
            log.warning(
                "%s has no %s kernels for %s, so it is emulated, and slower than %s.",
                *(self.backend_name, precision.name, self.backend.device),
                registry.native_float(self.backend).name,
            )

    def calibration_fingerprints(self) -> list[str]:
        """Of the prompts that the statistics come from, whether or not they exist yet."""
        if given := self._given_statistics.get("unet"):
            return list(Statistics.source_of(given).get("prompts", ()))
        return [fingerprint(prompt) for prompt in self.effort.prompts]

    def statistics_file(self, name: str = "unet") -> Path:
        """The UNet's serve with any ControlNet and, unless they are calibrated too, any LoRAs."""
        if given := self._given_statistics.get(name):
            return given
        effort, label = self.effort, self.components[name].label
        whole = self.checkpoint if self.settings.calibrate_loras else self._plain
        cast, name = cast_for(whole, name)
        source = self._source(cast, name)

        def make(folder: Path) -> None:
            sizes = len(effort.prompts), effort.steps, effort.side
            log.info("Calibrating %s on %d prompts of %d steps at %d px", label, *sizes)
            kept = self.store.progress_folder(folder) / statistics.FILE_NAME
            with self.making("calibrate", "Calibration failed", *self.checkpoint.parts):
                device, low_vram = self.backend.device, self.settings.low_vram
                job = Calibration(cast, name, self.tokenizers, effort, device, low_vram)
                job.statistics(source, kept).save(folder / statistics.FILE_NAME)
                del job

        inputs = {**source, "format": statistics.FORMAT}
        return self.store.obtain("statistics", name, inputs, make).path

    def recipe_of(self, name: str) -> Recipe:
        """A denoiser's, before the attention rule. A recipe file's patterns are the UNet's."""
        if name not in self._recipes:
            level, edits = self.settings.level, self.settings.edits
            assert level is not None
            if edits and name != "unet":
                edits = replace(edits, patterns={})
            seen = Statistics.load(self.statistics_file(name))
            self._recipes[name] = plan(seen, self.precision(name), level, edits)
        return self._recipes[name]

    def fitted(self, name: str) -> Component:
        """The component as it is built: a VAE in FP16 is rescaled, so that it cannot overflow."""
        component = self.components[name]
        if component.folder != "vae" or self.floats(name) is not Precision.FP16:
            return component

        def make(_folder: Path) -> Json:
            log.info("Measuring the VAE's range for FP16")
            halves = self.components["vae_encoder"], self.components["vae_decoder"]
            with self.making("calibrate", "PyTorch failed on the VAE", "vae"):
                return vae.activation_peaks(*halves, self.backend.device)

        inputs = {"vae": self.digest("vae"), "side": PROBE_SIDE}
        peaks = self.store.obtain("references", "vae-peaks", inputs, make).details
        return replace(component, stream_divisor=divisor_for(peaks[name]))

    def digest(self, folder: str, plain: bool = False) -> str:
        """Of all that decides this part of the checkpoint, but for the LoRAs if `plain`."""
        return self._digest((self._plain if plain else self.checkpoint).parts[folder])

    @contextmanager
    def making(self, stage: str, failure: str, *folders: str) -> Iterator[None]:
        """Time a stage that reads the checkpoint's `folders`, and hand back its memory."""
        with self._reading(stage, failure, *folders):
            yield
            # A collection takes half a second, which is more than a small model's stages do.
            if any(is_large(self.checkpoint, folder) for folder in ("unet", "vae")):
                release_memory()

    @contextmanager
    def _reading(self, stage: str, failure: str, *folders: str) -> Iterator[None]:
        with self.clock.stage(stage), blaming(failure):
            yield
            for folder in folders:
                self.digest(folder)  # nothing made from weights that changed meanwhile is kept

    def _take(
        self,
        checkpoint: Checkpoint,
        settings: BuildSettings,
        lora_digests: dict[Path, str],
        recipes: dict[str, Recipe],
    ) -> None:
        self.checkpoint, self.components = checkpoint, components_of(checkpoint)
        self.settings, self._lora_digests, self._recipes = settings, lora_digests, recipes

    def _digest(self, part: Part) -> str:
        made: dict[str, object] = {"files": [*map(self._file_digest, part.files)]}
        if part.original:
            made |= {"original": part.original, "config": part.config}
        if part.loras:
            made["loras"] = [(self._lora_digests[path], weight) for path, weight in part.loras]
        for path, _ in part.loras:
            if not path.exists() or self._lora_digest(path) != self._lora_digests[path]:
                raise BytefusionError(f"{path} changed while it was in use. Set the LoRAs again.")
        return key_of(made)

    def _lora_digest(self, path: Path) -> str:
        return key_of({"files": [*map(self.store.digest, lora_sources(path))]})

    def _file_digest(self, path: Path) -> str:
        digest = self.store.digest(path)
        if self._digests.setdefault(path, digest) != digest:
            raise BytefusionError(f"{path} changed while it was in use. Load the model again.")
        return digest

    def _source(self, cast: Checkpoint, name: str) -> Json:
        """All that a denoiser's statistics depend on. `unet` is that of the denoiser itself."""
        effort, digests = self.effort, {n: self._digest(part) for n, part in cast.parts.items()}
        source = {
            "unet": self._digest(replace(cast.parts[name], loras=())),
            "text": [digests.pop(f) for f in (*TEXT_ENCODERS, "tokenizer", "tokenizer_2")],
            "vae": digests.pop("vae"),
            "scheduler": digests.pop("scheduler"),
            "force_zeros_for_empty_prompt": "unet" in cast.zero_negatives,
            "prompts": [fingerprint(prompt) for prompt in effort.prompts],
            "steps": effort.steps,
            "side": effort.side,
            "guidance_scale": effort.guidance_scale,
        }
        if [*digests.values()] != [source["unet"]]:
            source["beside"] = digests
        if effort.images and (cast.controlnets or cast.inpaints):
            source["images"] = [*map(self.store.digest, effort.images)]
        return source

    @cached_property
    def _given_statistics(self) -> dict[str, Path]:
        """The files of --statistics, by the denoiser that each was calibrated on."""
        found: dict[str, Path] = {}
        for place in several(self.settings.statistics):
            path = expanded(place)
            source = Statistics.source_of(path)
            names = [n for n in self.denoisers if self.digest(n, plain=True) == source.get("unet")]
            if not names:
                raise BytefusionError(
                    f"{path} was calibrated on other UNet files than {self.checkpoint.name}'s. "
                    "Leave out --statistics to calibrate this model."
                )
            if twice := found.keys() & names:
                raise BytefusionError(f"--statistics has two files for {min(twice)}. Give it one.")
            self._warn_of_other_source(path, source)
            found |= dict.fromkeys(names, path)
        return found

    def _warn_of_other_source(self, path: Path, source: Json) -> None:
        """Warn if the statistics at `path` were recorded with other parts around the denoiser."""
        descriptions = {"vae": "VAE", "scheduler": "scheduler config or prediction type"}
        differences = [
            description
            for part, description in descriptions.items()
            if part in source and source[part] != self.digest(part)
        ]
        if differences:
            log.warning(
                "%s was calibrated with another %s than this run's, which can lower the quality. "
                "Leave out --statistics to calibrate with this run's.",
                path,
                " and another ".join(differences),
            )

    def _reject_unused_calibration_options(self) -> None:
        options = self.settings.list_calibration_options()
        if not (options and self.settings.statistics and self.settings.level):
            return
        if self._given_statistics.keys() >= set(self.denoisers):
            raise BytefusionError(
                "--statistics replaces all calibration here, so it cannot be combined with "
                f"{' or '.join(options)}."
            )

    @cached_property
    def _decoder_asked(self) -> Precision | None:
        """`--int8` takes in a decoder of SDXL's size, where the back end gains by that."""
        if self.settings.vae_asked or self.settings.asked is not Precision.INT8:
            return self.settings.vae_asked
        pays = self.backend.int8_decoder and Precision.INT8 in self.backend.native()
        return Precision.INT8 if pays and is_large(self.checkpoint, "vae") else None

    @cached_property
    def _decoder_recipe(self) -> Recipe:
        encoder, decoder = self.components["vae_encoder"], self.fitted("vae_decoder")
        source = {"vae": self.digest("vae"), "stream_divisor": decoder.stream_divisor}

        def make(folder: Path) -> None:
            with self.making("calibrate", "Calibration of the VAE failed", "vae"):
                seen = vae.calibrate_decoder(encoder, decoder, self.backend.device, source)
                seen.save(folder / statistics.FILE_NAME)

        inputs = source | {"format": statistics.FORMAT, "side": vae.CALIBRATION_SIDE}
        path = self.store.obtain("statistics", decoder.name, inputs, make).path
        return plan(Statistics.load(path), Precision.INT8, 1)
