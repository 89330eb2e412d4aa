"""The bounded queue between the event loop and the one thread that runs the engines."""

from __future__ import annotations

import asyncio
import math
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from bytefusion.errors import BytefusionError
from bytefusion.pipelines.pipeline import Result
from bytefusion.workflows.serve.health import HealthMonitor
from bytefusion.workflows.serve.menu import Order, Refusal

_Turn = tuple[Order, Future[Result], threading.Event]
_POLL_SECONDS = 0.5  # the interval at which an idle thread checks for a due self-test


class _Abandoned(BytefusionError):
    """The client has left."""


class Line:
    """`size` requests may wait beside the one that is drawn."""

    def __init__(self, size: int, health: HealthMonitor) -> None:
        self._health = health
        self.size, self.taken = size, 0
        self._usual_seconds = 0.0  # of a request, lately
        self._first = asyncio.Lock()  # the waiting is done here, where leaving costs nothing
        self._turns: queue.SimpleQueue[_Turn | None] = queue.SimpleQueue()

    @property
    def retry_seconds(self) -> int:
        return max(math.ceil(self._usual_seconds), 1)

    def require_room(self) -> None:
        if self.taken > self.size:
            raise Refusal(f"The queue of {self.size} requests is full. Try again.", status=429)

    @contextmanager
    def place(self) -> Iterator[None]:
        self.require_room()
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1

    async def draw(self, order: Order) -> tuple[Result, float]:
        """The images, and the milliseconds of waiting. Cancelling it stops it within a step."""
        start, left = time.perf_counter(), threading.Event()
        done: Future[Result] = Future()
        async with self._first:
            waited = time.perf_counter() - start
            self._turns.put((order, done, left))
            try:
                result = await asyncio.wrap_future(done)
            finally:
                left.set()
        self._usual_seconds += (result.latency.pipeline_ms / 1000 - self._usual_seconds) / 2
        return result, 1000 * waited

    def work(self) -> None:
        """Draws in the calling thread, until `close`."""
        while True:
            self._health.retry_if_due()
            try:
                turn = self._turns.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if turn is None:
                return
            self._run_turn(*turn)

    def close(self) -> None:
        self._turns.put(None)

    def _run_turn(self, order: Order, done: Future[Result], left: threading.Event) -> None:
        def raise_if_abandoned() -> None:
            if left.is_set():
                raise _Abandoned

        if not done.set_running_or_notify_cancel():
            return
        try:
            result = order.draw(raise_if_abandoned)
        except _Abandoned as error:
            done.set_exception(error)
        except Exception as error:  # the request that caused it reports it
            self._health.test_pipeline(order.pipe)  # first, so that /ready is current by then
            done.set_exception(error)
        else:
            self._health.record_success(order.pipe)
            done.set_result(result)
