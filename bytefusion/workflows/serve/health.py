"""Whether the server can generate images, judged by its requests and by self-tests."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from bytefusion.pipelines.pipeline import Pipeline

log = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 3
RETRY_SECONDS = 5.0


class HealthMonitor:
    """A self-test tells a broken engine from a request that fails by itself.

    A load balancer sends nothing to a server that is not ready, so recovery cannot wait for a
    request that succeeds. `record_status` runs in the event loop, and the tests in the engines'
    thread.
    """

    def __init__(self, run_self_test: Callable[[Pipeline], None]) -> None:
        self._run_self_test = run_self_test
        self._broken_pipelines: set[Pipeline] = set()
        self._failure_count = 0
        self._next_retry_time = 0.0

    @property
    def is_healthy(self) -> bool:
        return not self._broken_pipelines and self._failure_count < MAX_CONSECUTIVE_FAILURES

    def record_status(self, status: int) -> None:
        if status == 200:
            self._failure_count = 0
        elif status == 500:
            self._next_retry_time = time.monotonic() + RETRY_SECONDS
            self._failure_count += 1

    def record_success(self, pipeline: Pipeline) -> None:
        self._broken_pipelines.discard(pipeline)

    def test_pipeline(self, pipeline: Pipeline) -> None:
        try:
            self._run_self_test(pipeline)
        except Exception as error:  # each backend has exception types of its own
            if pipeline not in self._broken_pipelines:
                log.error("/ready answers 503 until the self-test passes again: %s", error)
            self._broken_pipelines.add(pipeline)
        else:
            self.record_success(pipeline)
        self._next_retry_time = time.monotonic() + RETRY_SECONDS

    def retry_if_due(self) -> None:
        if self.is_healthy or time.monotonic() < self._next_retry_time:
            return
        for pipeline in list(self._broken_pipelines):
            self.test_pipeline(pipeline)
        # Admit requests again, but let a single further failure count as before.
        self._failure_count = min(self._failure_count, MAX_CONSECUTIVE_FAILURES - 1)
