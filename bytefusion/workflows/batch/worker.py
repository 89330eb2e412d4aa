"""Draws a batch's tasks, in this process or in one of Ray's."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL.Image import Image

from bytefusion.errors import BytefusionError
from bytefusion.models.lora import lora_entries
from bytefusion.notices import collected, in_fields
from bytefusion.pipelines.denoise import Batch
from bytefusion.pipelines.pipeline import Pipeline
from bytefusion.pipelines.stages import Stages
from bytefusion.reports.latency import Latency
from bytefusion.reports.png import encoded
from bytefusion.workflows.batch.cells import FIELDS
from bytefusion.workflows.batch.plan import Setup, Task


@dataclass(frozen=True)
class Outcome:
    """A task's images, which are PNG files once it is `packed`, or its error."""

    names: Sequence[str]
    images: Sequence[Image] = ()
    pngs: Sequence[bytes] = ()
    latency: Latency | None = None
    seconds: float = 0  # since its worker finished the last task, but for building and loading
    warnings: list[str] = field(default_factory=list)
    error: str | None = None

    def packed(self) -> Outcome:
        return replace(self, images=(), pngs=[*map(encoded, self.images)])


class Worker:
    def __init__(self, stages: Stages) -> None:
        self._pipe, self._loras = Pipeline(stages), tuple(lora_entries(stages.settings.loras))
        # It keeps the run's LoRAs, so that an earlier row's cannot reject this row's prompt.
        self._planning_pipeline = Pipeline(copy.copy(stages))
        self._group: str | None = None
        self._broken: BytefusionError | None = None  # why this group's engines cannot be had
        self._since = time.perf_counter()

    def __call__(self, task: Task) -> Outcome:
        names = [image.name for image in task.images]
        try:
            return self._draw(task, names)
        except (BytefusionError, OSError) as error:
            return Outcome(names, error=in_fields(error, FIELDS))
        finally:
            self._since = time.perf_counter()

    def _draw(self, task: Task, names: list[str]) -> Outcome:
        setup, count = task.setup, len(names)
        for path, digest in setup.files.items():
            if self._pipe.stages.store.digest(Path(path)) != digest:
                raise BytefusionError(f"{path} is not the file that it was as the batch started.")
        # An engine has one batch size, so a short batch is filled up with its last image.
        filled = [*task.images, *task.images[-1:] * (setup.options.get("batch_size", 1) - count)]
        texts = [image.prompt for image in filled]
        with collected() as warnings:
            batch = self._planning_pipeline.plan(texts, **setup.options)
        batch = replace(batch, seeds=[image.seed for image in filled])
        if setup.group != self._group:
            self._change_to(setup, batch)
            self._since = time.perf_counter()
        if self._broken:
            raise self._broken.with_traceback(None)
        result = self._pipe.draw(batch, texts, on_step=lambda: None)
        return Outcome(
            names,
            result.images[:count],
            latency=replace(result.latency, images=count),
            seconds=time.perf_counter() - self._since,
            warnings=[in_fields(text, FIELDS) for text in warnings],
        )

    def _change_to(self, setup: Setup, batch: Batch) -> None:
        self._group, self._broken, drawn = setup.group, None, self._pipe.drawn
        stages = self._pipe.stages
        try:
            if setup.loras != self._loras:
                if drawn and stages.shapes("unet", drawn) != stages.shapes("unet", batch.image):
                    self._pipe = Pipeline(stages)  # or the last size would get these LoRAs too
                self._pipe.set_loras(setup.loras)
                self._loras = setup.loras
            self._pipe.prepare(batch.image)
        except BytefusionError as error:
            self._broken = error
