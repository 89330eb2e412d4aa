"""Runs contenders in turn, round after round, so that a machine's drift reaches all alike."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from bytefusion.reports.speed import Entry
from bytefusion.workflows.bench.trial import Work

log = logging.getLogger(__name__)

_QUIET = {"DIFFUSERS_VERBOSITY": "error", "TRANSFORMERS_VERBOSITY": "error"}


@dataclass(frozen=True)
class Contender:
    name: str
    command: Sequence[str]  # of a process that calls trial.take_turn
    work: Work
    builds: bool = False  # so it is started once before the rounds
    cold: bool = False  # that start finds nothing built
    environment: Mapping[str, str] = field(default_factory=dict)
    precisions: Mapping[str, str] = field(default_factory=dict)  # by module, where known


def race(contenders: Sequence[Contender], rounds: int) -> list[Entry]:
    """A contender that fails drops out, with its reason, and the others go on."""
    entries = [Entry(contender.name, contender.precisions) for contender in contenders]
    for number in range(rounds + 1):
        for contender, entry in zip(contenders, entries, strict=True):
            if entry.failure or not (number or contender.builds):
                continue
            log.info("%s: %s", f"Round {number} of {rounds}" if number else "Building", entry.name)
            found = _turn(contender, timed=number > 0)
            if "error" in found:
                entry.failure = found["error"]
            elif number:
                entry.add_turn(**found)
            elif contender.cold:
                entry.cold_first_step_s = found["first_step_s"]
    return entries


def _turn(contender: Contender, timed: bool) -> dict[str, Any]:
    home = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**_QUIET, **os.environ, **contender.environment}
    with tempfile.TemporaryDirectory() as folder:
        findings = Path(folder, "findings.json")
        work = asdict(replace(contender.work, timed=timed))
        request = {"work": work, "findings": findings, "launched": time.time()}
        code = subprocess.run(
            contender.command,
            input=json.dumps(request, default=_plain).encode(),
            stdout=2,  # what a library prints is no part of our table
            env=environment | {"PYTHONPATH": os.pathsep.join(home)},
            start_new_session=True,  # Ctrl-C is ours alone, and `run` then kills it
            check=False,
        ).returncode
        if code or not findings.exists():
            cause = "was killed, most likely for want of memory" if code == -9 else "crashed"
            return {"error": f"Its process {cause} (exit status {code})."}
        return dict(json.loads(findings.read_text()))


def _plain(value: Any) -> object:
    """A path or one of NumPy's numbers, as JSON can hold it."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item()
