"""Measures levels and groups of layers on this device, to find the fastest good recipe."""

from __future__ import annotations

import gc
import itertools
import logging
import math
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL.Image import Image

from bytefusion.calibration.recipe import Recipe
from bytefusion.errors import BytefusionError
from bytefusion.groups import grouped
from bytefusion.models.tokens import chunks_of
from bytefusion.notices import collected
from bytefusion.pipelines.pipeline import Pipeline
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import LEVELS, Precision
from bytefusion.recipe_file import recipe_text
from bytefusion.reports.tuning import Trial, Tuning, fastest
from bytefusion.settings import BuildSettings, Place
from bytefusion.store import MANIFEST
from bytefusion.workflows.commands import Commands
from bytefusion.workflows.compare import comparison_prompts
from bytefusion.workflows.compiled import conditions, require_describing
from bytefusion.workflows.configurations import (
    CHOICE,
    float_beside,
    only_for_8_bits,
    take_shared_options,
)
from bytefusion.workflows.profile import time_layers
from bytefusion.workflows.scores import IDENTICAL_PSNR, psnr

log = logging.getLogger(__name__)

_FORMATS = (Precision.INT8, Precision.FP8)
_GROUP = re.compile(r".*?(resnets|attentions|samplers)\.\d+")
_SLOWER = 1.1  # a group's time over its time in float
_UNSTEADY = 1.2  # between two timings of one recipe


@dataclass(frozen=True)
class _Candidate:
    precision: Precision
    level: float
    floats: tuple[str, ...] = ()  # groups of layers

    @property
    def name(self) -> str:
        groups = f", {len(self.floats)} group{'s' * (len(self.floats) > 1)} in float"
        return f"{self.precision.name} level {self.level:g}{groups if self.floats else ''}"

    @property
    def text(self) -> str:
        return recipe_text(self.precision, self.level, self.floats)


def tune(
    model: Place = "xl-1.0",
    prompts: Place | Sequence[str] | None = None,
    *,
    min_psnr: float = 30.0,
    formats: str | Sequence[str] | None = None,
    keep_engines: bool = False,
    **options: Any,
) -> Tuning:
    """`formats` are those to try, by default the native 8-bit ones. `min_psnr` is for the mean.

    `prompts` is a list or a file. `options` are those of Pipeline.load and of a pipeline's call.
    """
    floor: object = min_psnr
    if not (isinstance(floor, Real) and 0 <= float(floor) <= IDENTICAL_PSNR):
        raise BytefusionError(f"--min-psnr is from 0 to {IDENTICAL_PSNR:g} dB, not {floor!r}.")
    for name in (*CHOICE, "target", "fast", "fast_calls"):
        if options.pop(name, None):
            raise BytefusionError(
                f"tune takes no --{name.replace('_', '-')}: it chooses the recipe, by timing "
                "every step on this machine."
            )
    named = [formats] if isinstance(formats, str) else formats or []
    if wrong := [name for name in named if str(name).lower() not in _FORMATS]:
        raise BytefusionError(
            f"tune tries int8 and fp8, not {wrong[0]}. --float-precision sets the float."
        )
    asked, build = [Precision(name.lower()) for name in named], take_shared_options(options)
    first = Stages(model, BuildSettings(**build, precision=asked[-1] if asked else None))
    tried = list(dict.fromkeys(asked)) or [p for p in _FORMATS if p in first.backend.native()]
    settings = replace(first.settings, backend=first.backend_name)
    for precision in tried:  # each is refused now, or not at all
        first = Stages(model, replace(settings, precision=precision), static=True)
    image = first.checkpoint.image_settings(**options)
    texts, count = comparison_prompts(first, prompts, image)

    with tempfile.TemporaryDirectory() as folder:
        search = _Search(model, first, texts, options, min_psnr, Path(folder), keep_engines)
        for precision in tried:
            for level in LEVELS:
                search.measure(_Candidate(precision, level))
        search.try_groups()
        steady = search.confirm()
    if tried and all(trial.failure for trial in search.trials[1:]):
        raise BytefusionError(f"No 8-bit recipe could be measured. {search.trials[1].failure}")
    title = f"{conditions(first, image)}: {count} image{'s' * (count > 1)} of {image.steps} steps"
    return Tuning(title, first.backend_name, min_psnr, search.trials, steady)


def command_for(model: Place, recipe: Path, options: Mapping[str, Any]) -> str:
    """The command that draws with `recipe`, which `tune` chose with these options."""
    image = {name: value for name, value in options.items() if name not in CHOICE}
    stages = Stages(model, BuildSettings(**take_shared_options(image), recipe=recipe))
    unused = () if stages.settings.level else only_for_8_bits(stages.settings)
    return Commands(model, stages, image).run(**dict.fromkeys(unused))


@dataclass(frozen=True)
class _Drawn:
    images: list[Image]
    ms: float  # for one image of the fastest batch, as noise only adds time
    exported: bool


class _Search:
    def __init__(
        self,
        model: Place,
        first: Stages,
        prompts: Sequence[str],
        options: dict[str, Any],
        min_psnr: float,
        folder: Path,
        keep_engines: bool,
    ) -> None:
        self._model, self._settings, self._folder = model, first.settings, folder
        self._prompts, self._options, self._min_psnr = prompts, options, min_psnr
        self._keep, self._started = keep_engines, time.time()
        with collected():  # drawing gives the same warnings
            whole = Pipeline(first).plan(prompts, **options)
        lengths = dict.fromkeys(chunks_of(own, whole.negative) for own in whole.prompts)
        self._images = [replace(whole.image, chunks=count) for count in lengths]
        self._shapes = first.shapes("unet", self._images[0])
        self._trials: dict[_Candidate, Trial] = {}
        self._by_digest: dict[str, Trial] = {}
        self._new_folders: dict[_Candidate, list[Path]] = {}
        first.recipe("unet", self._shapes)  # calibrates, and refuses bad statistics at once
        self._float_stages = Stages(model, float_beside(first), static=True)
        precision = self._float_stages.precision("unet")
        drawn = self._draw(precision.name, self._float_stages)
        self._originals = drawn.images
        self._floats = Trial(precision.name, recipe_text(precision), drawn.ms)

    @property
    def trials(self) -> list[Trial]:
        return [self._floats, *self._trials.values()]

    def measure(self, candidate: _Candidate) -> Trial:
        stages, recipe = self._stages(candidate)
        if (digest := recipe.digest()) in self._by_digest:
            log.info("%s is the same as %s here", candidate.name, self._by_digest[digest].name)
            return self._by_digest[digest]
        trial = Trial(candidate.name, candidate.text)
        try:
            drawn = self._draw(candidate.name, stages)
        except BytefusionError as error:  # one that cannot be built must not cost the others
            log.warning("%s failed: %s", candidate.name, error)
            trial = replace(trial, failure=str(error))
        else:
            scores = [psnr(*pair) for pair in zip(self._originals, drawn.images, strict=True)]
            trial = replace(
                trial, ms_per_image=drawn.ms, psnr=fmean(scores), worst_psnr=min(scores)
            )
            log.info("  %.0f ms an image, at %.1f dB", drawn.ms, trial.psnr)
            if not self._keep:
                self._new_folders[candidate] = self._made_by(stages, drawn.exported)
        self._trials[candidate] = self._by_digest[digest] = trial
        self._remove_all_but(self._winner(), self._quickest())
        return trial

    def try_groups(self) -> None:
        """From the quickest level, leave in float the groups that are slower in 8 bits, and then
        as few of the most sensitive ones as the floor needs.
        """
        if (base := self._quickest()) is None:
            return
        stages, recipe = self._stages(base)
        ranked, floor = _by_sensitivity(recipe), self._min_psnr
        if 0 < len(slower := self._slower_groups(stages, ranked)) < len(ranked):
            self.measure(replace(base, floats=slower))
            base = self._quickest() or base
        if (trial := self._trials[base]).holds(floor):
            return
        rest = [group for group in ranked if group not in base.floats]
        too_few, enough = 0, len(rest)
        while enough - too_few > 1:
            best_ms = fastest(self.trials, floor).ms_per_image or 0
            if not trial.holds(floor) and (trial.ms_per_image or 0) > best_ms:
                break  # it needs more float, and has already lost
            count = (too_few + enough) // 2
            trial = self.measure(replace(base, floats=(*base.floats, *rest[:count])))
            too_few, enough = (too_few, count) if trial.holds(floor) else (count, enough)

    def confirm(self) -> bool:
        """Time float and the winner again. False if the machine was too unsteady to be sure."""
        steady = True
        if winner := self._winner():
            sides = (
                (self._floats, self._float_stages),
                (self._trials[winner], self._stages(winner)[0]),
            )
            floats, own = (
                (trial.ms_per_image or 0, self._draw(f"{trial.name} again", stages).ms)
                for trial, stages in sides
            )
            steady = own[1] < floats[1] and all(
                max(ms) < _UNSTEADY * min(ms) for ms in (floats, own)
            )
            self._floats = replace(self._floats, ms_per_image=min(floats))
            self._trials[winner] = replace(self._trials[winner], ms_per_image=min(own))
        self._remove_all_but(self._winner())
        return steady

    def _winner(self) -> _Candidate | None:
        """None if float is."""
        best = fastest(self.trials, self._min_psnr)
        return next((own for own, trial in self._trials.items() if trial is best), None)

    def _quickest(self) -> _Candidate | None:
        """Whatever its quality."""
        times = {own: x.ms_per_image for own, x in self._trials.items() if x.ms_per_image}
        return min(times, key=times.__getitem__, default=None)

    def _slower_groups(self, stages: Stages, groups: Sequence[str]) -> tuple[str, ...]:
        log.info("Timing each group of layers")
        try:
            require_describing(stages)
            sides = time_layers([self._float_stages, stages], "unet", self._shapes, 5)
        except BytefusionError as error:
            log.warning("Groups of layers are chosen by their quality alone. %s", error)
            return ()
        floats, own = (timing.by_module(_group_of) for timing, _ in sides)
        return tuple(g for g in groups if own.get(g, 0) > _SLOWER * floats.get(g, math.inf))

    def _stages(self, candidate: _Candidate) -> tuple[Stages, Recipe]:
        """From a recipe file, so that what is measured is what is written."""
        path = self._folder / "candidate.toml"
        path.write_text(candidate.text)
        settings = replace(self._settings, precision=None, recipe=path)
        stages = Stages(self._model, settings, static=True)
        recipe = stages.recipe("unet", self._shapes)
        assert recipe is not None
        return stages, recipe

    def _draw(self, name: str, stages: Stages) -> _Drawn:
        log.info("Trying %s", name)
        gc.collect()  # the last trial's engines
        batches = list(Pipeline(stages).batches(self._prompts, **self._options))
        return _Drawn(
            [image for batch in batches for image in batch.images],
            min(batch.latency.pipeline_ms / batch.latency.images for batch in batches),
            exported="export" in batches[0].latency.setup_ms,
        )

    def _made_by(self, stages: Stages, exported: bool) -> list[Path]:
        made = set()
        for name, image in itertools.product(stages.denoisers, self._images):
            shapes = stages.shapes(name, image)
            if self._is_new(engine := stages.engine(name, shapes).folder):
                made |= {engine, stages.onnx(name, shapes).folder} if exported else {engine}
        return list(filter(self._is_new, made))

    def _is_new(self, folder: Path) -> bool:
        return (folder / MANIFEST).stat().st_mtime >= self._started

    def _remove_all_but(self, *kept: _Candidate | None) -> None:
        """Each full-size trial leaves 5 GB. What was in the cache before stays."""
        for candidate in [own for own in self._new_folders if own not in kept]:
            for folder in self._new_folders.pop(candidate):
                self._float_stages.store.discard(folder)


def _group_of(module: str) -> str:
    """Its resnet, transformer or resampler."""
    return match[0] if (match := _GROUP.match(module)) else module


def _by_sensitivity(recipe: Recipe) -> list[str]:
    """The groups that it quantizes. Those with the most error for their arithmetic come first."""
    groups = grouped(recipe.layers, _group_of)

    def worth(group: str) -> float:
        shares = [recipe.sensitivity[name] for name in groups[group]]
        return sum(own.error for own in shares) / sum(own.arithmetic for own in shares)

    return sorted(groups, key=worth, reverse=True)
