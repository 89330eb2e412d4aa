"""Draws every row of a file of prompts, in this process or on a Ray cluster."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from bytefusion.errors import BytefusionError, require_extra
from bytefusion.pipelines.stages import Stages
from bytefusion.reports.batch import BatchRun
from bytefusion.settings import BuildSettings, ImageSettings, Place, given, take_build_options
from bytefusion.values import expanded, several, whole
from bytefusion.workflows.batch.collector import ResultCollector
from bytefusion.workflows.batch.columns import ColumnSelector
from bytefusion.workflows.batch.ledger import ledger_of
from bytefusion.workflows.batch.plan import PICTURES, Planner
from bytefusion.workflows.batch.rows import read_rows
from bytefusion.workflows.batch.worker import Worker


def batch(
    prompts: Place,
    model: Place = "xl-1.0",
    *,
    output_dir: Place = "output",
    ray: str | bool | None = None,
    workers: int | None = None,
    prompt_column: str | None = None,
    ignore_columns: str | Sequence[str] | None = None,
    **options: Any,
) -> BatchRun:
    """Draws the rows whose images `output_dir` lacks. `ray` is an address, or True for a local one.

    `prompt_column` names the column of prompts, and `ignore_columns` those that set nothing.
    `options` are those of Pipeline.load, and those of a call for the rows that do not set them.
    """
    start, path = time.perf_counter(), expanded(prompts).absolute()
    whole("--workers", workers, 1, 10_000)
    if workers and not ray:
        raise BytefusionError("--workers needs --ray.")
    for name in ("batch_count", "num_warmup_runs"):
        if options.get(name) is not None:
            raise BytefusionError(f"batch draws one image for each row, and takes no {name}.")
    if ray:
        require_extra("ray", "ray", "pyarrow", "pandas")
    settings = BuildSettings(**take_build_options(options))
    settings.warn_of_unused()
    columns = ColumnSelector(prompt_column, several(ignore_columns))
    rows = read_rows(path, columns)  # once only, as it may be a pipe
    if (first := next(rows, None)) is None:
        raise BytefusionError(f"{path} holds no prompts.")
    address = os.environ.get("RAY_ADDRESS", "local") if ray is True else str(ray)
    if ray:
        from bytefusion.workflows.batch.cluster import is_local_cluster, on_ray

    stages = Stages(model, settings) if not ray or is_local_cluster(address) else None
    folder = path.parent if path.is_file() else Path.cwd()
    planner = Planner(model, settings, _anchored(options), folder, stages)
    with ledger_of(expanded(output_dir).absolute(), path, folder) as ledger:
        collector = ResultCollector(ledger)
        waiting = collector.plan_rows(itertools.chain([first], rows), planner)
        tasks = ledger.tasks(planner.usual.batch_size)
        if ray:
            outcomes = on_ray(tasks, model, settings, planner.build_hash, address, workers)
        else:
            assert stages is not None
            stages.warn_of_emulation()
            worker = Worker(stages)
            outcomes = (worker(task) for task in tasks)
        if waiting:
            with closing(outcomes):
                collector.collect_outcomes(outcomes, waiting)
    collector.run.seconds = time.perf_counter() - start
    return collector.run


def _anchored(options: dict[str, Any]) -> dict[str, Any]:
    """Without those that are not given, and with pictures by their whole paths."""
    found = given(ImageSettings, options)
    for name in found.keys() & PICTURES:
        if not all(isinstance(place, Place) for place in several(found[name])):
            raise BytefusionError(f"For a batch, {name} is the path of a file.")
        paths = [str(expanded(place).absolute()) for place in several(found[name])]
        found[name] = paths if name == "control_image" else paths[0]
    return found
