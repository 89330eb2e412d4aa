"""The engines that a pipeline has in memory: all of them, or one at a time with `low_vram`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from bytefusion.engines.job import create_zero_inputs
from bytefusion.errors import blaming
from bytefusion.models.components import Engine, Shapes, Tensors
from bytefusion.pipelines.checks import calls_are_slow, first_call, get_check_reference
from bytefusion.pipelines.measured import release_memory
from bytefusion.pipelines.stages import Stages
from bytefusion.pipelines.timing import Stopwatch
from bytefusion.store import Artifact

SWAPPING = "swapping"  # the stopwatch's name for the time between one engine and the next
# The engines of pipelines that take turns and never swap LoRAs, so that each is in memory once.
Shared = dict[tuple[str, Shapes, str | None], Engine]


class Loaded:
    def __init__(self, stages: Stages, shared: Shared | None = None) -> None:
        self._stages, self._shared = stages, shared
        self._built: dict[str, tuple[Shapes, Artifact]] = {}
        self._held: dict[str, Engine] = {}
        self._checked: set[str] = set()
        self._variants: dict[str, str | None] = {}  # the LoRAs in each that is built

    def prepare(self, shapes: Mapping[str, Shapes]) -> None:
        """Build the engines that are missing and, if there is room, load and check them."""
        stages = self._stages
        if stages.is_shape_independent and self._shared is None:
            self._reshape_engines(shapes)
        self._built = {n: own for n, own in self._built.items() if own[0] == shapes.get(n, own[0])}
        if not (missing := [name for name in shapes if name not in self._built]):
            return
        self._checked -= set(missing)
        self._drop(*(self._held if stages.settings.low_vram else missing))
        for name in missing:
            stages.recipe(name, shapes[name])  # first, as bad statistics or prompts end the run
        # Nothing is loaded until all is built, as both need much memory.
        built = {name: (shapes[name], stages.engine(name, shapes[name])) for name in missing}
        for name in missing:
            get_check_reference(stages, name, shapes[name])
        if not stages.settings.low_vram:
            # The largest first, as loading holds an engine's weights twice.
            for name in sorted(missing, key=lambda name: -built[name][1].bytes):
                self._held[name] = self._load(name, *built[name])
            # The others too, as a new engine can move the memory that they share.
            for name, (own, artifact) in (self._built | built).items():
                first_call(stages, name, own, artifact, self._held[name])
        self._built |= built
        self._variants |= {name: stages.variant(name) for name in missing}

    def refresh(self) -> None:
        """Follow `stages.set_loras` for the engines in hand or, if that fails, take it back."""
        stages = self._stages
        stale = {
            name: shapes
            for name, (shapes, _) in self._built.items()
            if stages.variant(name) != self._variants[name]
        }
        # With no LoRAs left it is loaded again, which gives exactly the engine that was built.
        live = [n for n in stale if n in self._held and stages.refittable(n) and stages.variant(n)]
        try:
            self._forget(*stale.keys() - live)
            for name in live:
                stages.refit(name, *self._built[name], self._held[name])
                self._variants[name] = stages.variant(name)
            for name in live:
                first_call(stages, name, *self._built[name], self._held[name])
            self.prepare(stale)
        except BaseException:
            stages.undo_loras()
            self._forget(*stale)  # the next call loads them as they were
            raise

    def engines(self, watch: Stopwatch | None = None) -> dict[str, Engine]:
        """For the shapes last prepared. None of them keeps its weights in memory."""
        watch = watch or Stopwatch(self._stages.backend.device)
        return {name: partial(self._call, name, watch) for name in self._built}

    def _reshape_engines(self, shapes: Mapping[str, Shapes]) -> None:
        """Keep the loaded engines for new `shapes`. They were checked when they were loaded."""
        stages = self._stages
        for name in self._held.keys() & self._built.keys() & shapes.keys():
            previous_shapes, artifact = self._built[name]
            if previous_shapes == shapes[name]:
                continue
            del self._built[name]  # so that it is loaded again if the call fails
            if stages.backend.device.type == "cuda":  # the first call captures a graph
                component = stages.components[name]
                with stages.clock.stage("first call"), blaming(f"{component.label} failed"):
                    try:
                        self._held[name](create_zero_inputs(component, shapes[name]))
                    except torch.OutOfMemoryError:  # others may still hold their previous graphs
                        self._forget(*self._held)
                        return
            self._built[name] = shapes[name], artifact

    def _load(self, name: str, shapes: Shapes, artifact: Artifact) -> Engine:
        shared = {} if self._shared is None else self._shared
        if (key := (name, shapes, self._stages.variant(name))) not in shared:
            shared[key] = self._stages.load(name, shapes, artifact)
        return shared[key]

    def _call(self, name: str, watch: Stopwatch, inputs: Mapping[str, Tensor]) -> Tensors:
        if name not in self._held:
            with watch.span(SWAPPING):
                self._swap_in(name, inputs)
        return watch.timed(name, self._held[name])(inputs)

    def _swap_in(self, name: str, inputs: Mapping[str, Tensor]) -> None:
        stages, (shapes, artifact) = self._stages, self._built[name]
        together = ["unet", *stages.checkpoint.controlnets]  # as every step runs them all
        self._drop(*self._held.keys() - together * (name in together))
        try:
            engine = stages.load(name, shapes, artifact)
            if name not in self._checked:
                first_call(stages, name, shapes, artifact, engine)
            elif not calls_are_slow(stages):
                with stages.clock.stage("first call"):  # which may compile, or capture a graph
                    engine({key: value.clone() for key, value in inputs.items()})
        except BaseException:
            del self._built[name]  # its files may be gone, so the next run looks for them again
            raise
        self._checked.add(name)
        self._held[name] = engine

    def _forget(self, *names: str) -> None:
        self._built = {name: own for name, own in self._built.items() if name not in names}
        self._drop(*names)

    def _drop(self, *names: str) -> None:
        if held := self._held.keys() & names:
            if (device := self._stages.backend.device).type == "cuda":
                torch.cuda.synchronize(device)  # its last call may still be running
            with self._stages.clock.stage("load"):
                for name in held:
                    del self._held[name]
                release_memory()
