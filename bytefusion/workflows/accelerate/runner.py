"""The engines behind a pipeline's modules, kept in step with the modules' weights."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from bytefusion.engines.reference import require_finite
from bytefusion.errors import BytefusionError, blaming
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import CONTROL, Component, Engine, Shapes, Tensors
from bytefusion.pipelines import tiles
from bytefusion.pipelines.loaded import SWAPPING, Loaded
from bytefusion.pipelines.pipeline import latency_of
from bytefusion.pipelines.stages import Stages
from bytefusion.pipelines.timing import SetupClock, Stopwatch
from bytefusion.reports.latency import Latency
from bytefusion.settings import BuildSettings
from bytefusion.store import Store
from bytefusion.workflows.accelerate.copies import Copies
from bytefusion.workflows.accelerate.model import Model

log = logging.getLogger(__name__)


@dataclass
class _Call:
    """One call of a pipeline, from its first engine on."""

    watch: Stopwatch
    spans: ExitStack
    ran: set[tuple[str, object]] = field(default_factory=set)
    images: int = 0


class Runner:
    """`cast` has the modules of the pipeline that called last, by the names of their parts."""

    def __init__(self, model: Model, settings: BuildSettings, cast: Mapping[str, Copies]) -> None:
        self._model, self._settings, self.cast = model, settings, dict(cast)
        self._store, self._clock = Store(settings.cache_dir), SetupClock()
        self._busy = threading.RLock()  # engines have one set of buffers
        self._plain: dict[str, Path] = {}
        self._held: dict[tuple[str, object], tuple[list[object], Loaded]] = {}
        self._steady: dict[tuple[str, str], Tensor] = {}
        self._call: _Call | None = None
        self.latency: Latency | None = None
        with torch.inference_mode(False):
            self._follow_cast()

    @contextmanager
    def using(self, part: str, copies: Copies, lora_scale: float = 1) -> Iterator[_Call]:
        """Within this, the engines of `part` are those of that module as it is now."""
        with self._busy, _apart(self.stages.backend.device):
            if self._call and "text_encoder" in part and ("unet", None) in self._call.ran:
                self._call = None  # the last call was ended from outside, as by a callback
            if first := self._call is None:
                self._call = _Call(Stopwatch(self.stages.backend.device), ExitStack())
                self._call.spans.enter_context(self._call.watch.span("pipeline"))
            call = self._call
            try:
                copies.refresh()
                with call.watch.span(SWAPPING):
                    if first or self._copy(copies, 0) != self._plain.get(part):
                        self._follow_cast()
                    if (wanted := self._copy(copies, lora_scale)) != self._current[part]:
                        self._open(self._plain, self._current | {part: wanted})
                yield call
            except BaseException:
                self._call = None
                raise

    def run(self, name: str, shapes: Shapes, inputs: Mapping[str, Tensor]) -> Tensors:
        fitted = self._fitted(self.stages.components[name], shapes, inputs)
        return self._engine(name, shapes)(fitted)

    def run_skipping(self, name: str, copies: Copies, skip: int, ids: Tensor) -> Tensors:
        """A text encoder without its last layers."""
        engine = self._engine(name, Shapes(), skip, self._copy(copies, 1, skip))
        return engine({"input_ids": ids.to("cpu", torch.int32)})

    def run_vae(self, name: str, whole: Shapes, x: Tensor, one_of_many: bool) -> Tensors:
        """diffusers' own tiles are `one_of_many` shapes, whose engines all stay loaded."""
        stages, half = self.stages, self.stages.components[name]
        tile = stages.tile_of(whole)
        if tile != whole and stages.settings.vae_tile is None:
            log.warning(
                "The image is too large for %s in %s's memory, so it is tiled, which changes it "
                "slightly. vae_tile=0 keeps it whole all the same.",
                *(half.label, stages.backend.device),
            )
        engine = self._engine(name, tile, tile if one_of_many else None)
        inputs = self._fitted(half, whole, dict.fromkeys(half.inputs, x))
        return tiles.tiled(half, engine, tile)(inputs)

    def finish(self) -> None:
        """The pipeline's call has ended."""
        with self._busy:
            call, self._call = self._call, None
            if call is not None:
                call.spans.close()
                names = [name for name in self.stages.components if name in dict(call.ran)]
                self.latency = latency_of(self.stages, call.watch, names, call.images)
                for name, aside in self._held.keys() - call.ran:
                    if aside is not None:
                        del self._held[name, aside]

    def _follow_cast(self) -> None:
        with self._clock.stage("copy"):
            for copies in self.cast.values():
                copies.refresh()
        plain = {part: self._copy(copies, 0) for part, copies in self.cast.items()}
        if plain != self._plain:
            self._open(plain, plain)

    def _copy(self, copies: Copies, lora_scale: float, skip: int = 0) -> Path:
        with self._clock.stage("copy"):
            return copies.folder(self._store, lora_scale, skip)

    def _open(self, plain: dict[str, Path], current: dict[str, Path]) -> None:
        self.stages = self._stages(plain, current)
        self._plain, self._current = plain, current

    def _stages(self, plain: dict[str, Path], current: dict[str, Path]) -> Stages:
        stages = self._model.open(self._settings, plain, current)
        stages.clock = self._clock
        return stages

    def _loaded(self, name: str, aside: object, folder: Path | None) -> Loaded:
        """Each engine has its own, so that a change to one module reloads no other."""
        component, settings = self.stages.components[name], self._settings
        current = self._current | ({component.folder: folder} if folder else {})
        made_from: list[object] = [current[component.folder], list(component.inputs)]
        if name in self.stages.denoisers and settings.level:
            made_from.append(current if settings.calibrate_loras else self._plain)
        place = name, aside
        if settings.low_vram:  # they share one, which holds them in turn
            place, made_from = ("", None), [current, self._plain]
        if place not in self._held or self._held[place][0] != made_from:
            stages = self._stages(self._plain, current) if folder else self.stages
            self._held[place] = made_from, Loaded(stages)
        return self._held[place][1]

    def _engine(
        self, name: str, shapes: Shapes, aside: object = None, folder: Path | None = None
    ) -> Engine:
        """One that is `aside` is loaded beside the usual one, until a call does without it."""
        call, component = self._call, self.stages.components[name]
        assert call is not None
        failure = f"{component.label} failed"
        with call.watch.span(SWAPPING), blaming(failure):
            loaded = self._loaded(name, aside, folder)
            loaded.prepare({name: shapes})
        call.ran.add((name, aside))

        def run(inputs: Mapping[str, Tensor]) -> Tensors:
            with blaming(failure):
                outputs = loaded.engines(call.watch)[name](inputs)
            require_finite(component, self.stages.precision(name), outputs)
            return outputs

        return run

    def _fitted(self, component: Component, shapes: Shapes, given: Mapping[str, Tensor]) -> Tensors:
        inputs = {}
        for name, value in given.items():
            shape = component.shape(name, shapes)
            if value.ndim != len(shape) or any(
                size not in (1, wanted) for size, wanted in zip(value.shape, shape, strict=True)
            ):
                raise BytefusionError(
                    f"{component.label} was given {name} of shape {list(value.shape)}, where this "
                    f"model and its other inputs call for {list(shape)}."
                )
            device = "cpu" if name == "input_ids" else self.stages.backend.device
            # Always a new tensor, as an engine skips one that it has seen.
            value = value.detach().to(device, component.dtype(name)).expand(shape)
            inputs[name] = (
                self._kept(component, name, value) if name in (PROMPT, CONTROL) else value
            )
        return inputs

    def _kept(self, component: Component, name: str, value: Tensor) -> Tensor:
        """One tensor for as long as the values stay, however the caller makes or edits its own."""
        known = self._steady.get((component.name, name))
        if known is None or not torch.equal(known, value):
            known = self._steady[component.name, name] = value.clone()
        return known


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Calibration needs gradients, and a build must not draw from the caller's seed."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(gpus, device_type="cuda"),
    ):
        yield
