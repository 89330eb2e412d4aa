"""One contender's turn, in a process of its own, so that its start and its memory are its own.

It needs only the standard library, so that contenders can live in other environments.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from bytefusion.errors import BytefusionError

WARM_UP_SECONDS = 1
TIMED_SECONDS = 2


@dataclass
class Drawing:
    """One batch, by the latency table's row names. The rows add up to the whole."""

    ms: dict[str, float] = field(default_factory=dict)
    unet_calls: int = 0
    once_ms: float = 0  # work before it that is done once for a model, such as calibration


@dataclass(frozen=True)
class Work:
    model: str
    prompt: str
    image: Mapping[str, Any]  # the fields of ImageSettings
    options: Mapping[str, Any]  # the contender's own
    timed: bool = True  # else it only starts


# Loads the model, and returns what draws one batch with so many steps.
Loader = Callable[[Work], Callable[[int], Drawing]]


def take_turn(load: Loader) -> None:
    """Reads the work from standard input, and writes the findings to the file that it names."""
    request = json.load(sys.stdin)
    work = Work(**request["work"])
    try:
        findings = _measure(load(work), work, request["launched"]) | _peak_memory()
    except Exception as error:  # a peer's errors have types of their own
        kind = "" if isinstance(error, BytefusionError) else f"{type(error).__name__}: "
        findings = {"error": f"{kind}{error}"}
    Path(request["findings"]).write_text(json.dumps(findings))


def _measure(draw: Callable[[int], Drawing], work: Work, launched: float) -> dict[str, Any]:
    def batches(fewest: int, seconds: float) -> list[Drawing]:
        drawn: list[Drawing] = []
        while len(drawn) < fewest or sum(sum(d.ms.values()) for d in drawn) < 1000 * seconds:
            drawn.append(draw(work.image["steps"]))
        return drawn

    first = draw(1)
    stepped = time.time() - (first.ms["VAE-Dec"] + first.once_ms) / 1000
    drawings = []
    if work.timed:
        batches(work.image["num_warmup_runs"], WARM_UP_SECONDS - sum(first.ms.values()) / 1000)
        drawings = batches(work.image["batch_count"], TIMED_SECONDS)
    return {"first_step_s": stepped - launched, "drawings": [asdict(d) for d in drawings]}


def _peak_memory() -> dict[str, int]:
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's peak
        peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    elif sys.platform == "win32":
        peak = import_module("psutil").Process().memory_info().peak_wset  # accelerate brings it
    else:
        resource = import_module("resource")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch = sys.modules.get("torch")
    free, total = torch.cuda.mem_get_info() if torch and torch.cuda.is_initialized() else (0, 0)
    return {"peak_bytes": peak, "gpu_bytes": total - free}
