"""Latencies as a Server-Timing header and as Prometheus metrics."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from bytefusion.reports.latency import Latency

# From a text encoder's millisecond on a GPU to SDXL's minutes on a CPU.
_SECONDS = [unit * 10**power / 1000 for power in range(6) for unit in (1, 2, 5)]


class Metrics:
    def __init__(self, in_line: Callable[[], float], ready: Callable[[], float]) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        Gauge("bytefusion_queue", "Requests waiting or drawn", registry=own).set_function(in_line)
        Gauge("bytefusion_ready", "1 if it takes requests", registry=own).set_function(ready)
        self.requests = Counter(
            "bytefusion_requests", "Requests for images; 499 is cancelled", ["status"], registry=own
        )
        self._images = Counter("bytefusion_images", "Images delivered", registry=own)
        self._modules, self._stages = (
            Histogram(f"bytefusion_{name}_seconds", text, labels, registry=own, buckets=_SECONDS)
            for name, text, labels in (
                ("module", "A request's time in each module", ["module", "precision"]),
                ("stage", "A request's time in each stage", ["stage"]),
            )
        )

    def record(self, latency: Latency, stages_ms: Mapping[str, float]) -> None:
        self._images.inc(latency.images)
        for module in latency.modules:
            self._modules.labels(module.name, module.precision).observe(module.ms / 1000)
        for stage, ms in stages_ms.items():
            self._stages.labels(stage).observe(ms / 1000)


def server_timing(latency: Latency, stages_ms: Mapping[str, float]) -> str:
    modules = [
        f"{re.sub('[^a-z0-9]', '-', row.name.lower())};dur={row.ms:.2f};"
        f'desc="{row.title} {row.precision}"'
        for row in latency.modules
    ]
    return ", ".join([*modules, *(f"{stage};dur={ms:.2f}" for stage, ms in stages_ms.items())])
