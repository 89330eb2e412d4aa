"""How a batch run went."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bytefusion.reports.latency import Latency


@dataclass
class BatchRun:
    """Counts of rows. `latency` is that of the images that this run drew, on all its workers."""

    manifest: Path
    drawn: int = 0
    already_done: int = 0
    failed: int = 0
    warned: int = 0
    latency: Latency | None = None
    seconds: float = 0
    drawing_seconds: float = 0  # of all workers, from task to task, but for building and loading

    @property
    def busy(self) -> dict[str, float]:
        """The shares of the drawing time that were spent in the pipeline, and in its engines."""
        if self.latency is None:
            return {}
        parts = {"pipeline": self.latency.pipeline_ms, "engines": self.latency.engines_ms}
        return {name: ms / 1000 / self.drawing_seconds for name, ms in parts.items()}

    def as_json(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "latency"}
        own |= {"manifest": str(self.manifest), "busy": self.busy}
        return own | (self.latency.as_json() if self.latency else {})

    def __str__(self) -> str:
        lines = []
        if self.latency:
            busy = "The pipeline ran {pipeline:.1%} of the time, and its engines {engines:.1%}."
            lines += [str(self.latency), busy.format(**self.busy), ""]
        warned = f" ({self.warned:,} with warnings)" if self.warned else ""
        lines.append(
            f"{self.drawn:,} drawn{warned}, {self.already_done:,} already done, "
            f"{self.failed:,} failed, in {self.seconds:,.1f} s"
        )
        return "\n".join([*lines, f"Manifest: {self.manifest}"])
