"""Clocks for the latency table."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:  # peers time themselves with this, in environments of their own
    from bytefusion.models.components import Engine, Tensors


class Stopwatch:
    """Times engines on their own device: with events on a GPU, whose calls return early."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = self._mark()
        yield
        self._spans[name].append((start, self._mark()))

    def timed(self, name: str, engine: Engine) -> Engine:
        def run(inputs: Mapping[str, Tensor]) -> Tensors:
            with self.span(name):
                return engine(inputs)

        return run

    def milliseconds(self, name: str) -> list[float]:
        if self._device.type == "cpu":
            return [1000 * (end - start) for start, end in self._spans[name]]
        torch.cuda.synchronize(self._device)
        return [start.elapsed_time(end) for start, end in self._spans[name]]

    def _mark(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event


class SetupClock:
    """Wall time per stage. A stage that runs inside another is not counted twice."""

    def __init__(self) -> None:
        self._ms: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start, before = time.perf_counter(), sum(self._ms.values())
        yield
        inner = sum(self._ms.values()) - before
        self._ms[name] = self._ms.get(name, 0) + 1000 * (time.perf_counter() - start) - inner

    def take(self) -> dict[str, float]:
        taken, self._ms = self._ms, {}
        return taken
