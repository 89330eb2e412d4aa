"""Records each row's plan and outcome in the ledger, and reports them in the log."""

from __future__ import annotations

import itertools
import logging
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.notices import in_fields
from bytefusion.progress import progress_bar
from bytefusion.reports.batch import BatchRun
from bytefusion.reports.text import format_log_text
from bytefusion.workflows.batch.cells import FIELDS, is_label
from bytefusion.workflows.batch.ledger import Ledger
from bytefusion.workflows.batch.plan import PlannedImage, Planner
from bytefusion.workflows.batch.rows import Row
from bytefusion.workflows.batch.worker import Outcome

log = logging.getLogger(__name__)

_MAX_PENDING_WRITES = 4  # tasks that may wait for the disk


class ResultCollector:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.run = BatchRun(ledger.manifest)
        self._last_error: str | None = None
        self._first_warned_rows: dict[int, int] = {}  # by the hash of the warning
        self._repeat_counts: Counter[int] = Counter()  # by the hash of the warning

    def plan_rows(self, rows: Iterator[Row], planner: Planner) -> int:
        """Validate every row before any is generated. Return how many are to be generated."""
        pending_count = 0
        sizes_by_group: dict[str, tuple[int, int]] = {}
        for index, row in enumerate(rows):
            labels = {name: value for name, value in row.cells.items() if is_label(name)}
            if row.extra_cells:
                labels["extra_columns"] = row.extra_cells
            try:
                image = self._plan_row(row, index, planner)
            except BytefusionError as error:
                # The reader's messages name a line's own options, so they are not renamed.
                message = row.error or in_fields(error, FIELDS)
                self._ledger.refuse(row.number, labels, message)
                _log_row(row.number, message)
                self.run.failed += 1
                continue
            if row.warning:
                _log_row(row.number, row.warning)
            if self._ledger.add(row.number, labels, image):
                self.run.already_done += 1
            else:
                pending_count += 1
                options = image.setup.options
                sizes_by_group[image.setup.group] = options["width"], options["height"]
        for name in sorted(planner.unused):
            log.warning("--%s has no effect, as no row has an input_image.", name)
        self._ledger.write_manifest()
        log.info("%d rows to draw, %d already done", pending_count, self.run.already_done)
        _log_engine_sets(len(sizes_by_group), len(set(sizes_by_group.values())))
        return pending_count

    def collect_outcomes(self, outcomes: Iterator[Outcome], row_count: int) -> None:
        """Another thread encodes and writes each outcome while the next is generated."""
        unwritten: deque[Future[None]] = deque()
        try:
            first = list(itertools.islice(outcomes, 1))  # its builds would spoil the estimate
            with progress_bar("Drawing", row_count) as bar, ThreadPoolExecutor(1) as writer:
                for outcome in itertools.chain(first, outcomes):
                    unwritten.append(writer.submit(self._record, outcome))
                    bar.update(len(outcome.names))
                    while unwritten and (
                        len(unwritten) > _MAX_PENDING_WRITES or unwritten[0].done()
                    ):
                        unwritten.popleft().result()
            for written in unwritten:
                written.result()
            for name in self._ledger.unfinished():
                self._record(Outcome([name], error="Each worker that tried to draw it died."))
        finally:
            self._ledger.write_manifest()
        for warning_hash, repeat_count in self._repeat_counts.items():
            first_row = self._first_warned_rows[warning_hash]
            log.warning("Further rows with a warning of row %d: %d", first_row, repeat_count)

    def _plan_row(self, row: Row, index: int, planner: Planner) -> PlannedImage:
        if row.error:
            raise BytefusionError(row.error)
        if row.skipped_count and self._ledger.had_images:
            # Release 0.1.0 counted comments as rows. An image that it generated keeps its seed.
            legacy_image = planner.plan_image(row.cells, index + row.skipped_count)
            if self._ledger.find_legacy_image(legacy_image):
                return legacy_image
        return planner.plan_image(row.cells, index)

    def _record(self, outcome: Outcome) -> None:
        run, latency = self.run, outcome.latency
        if latency is None:
            for name in outcome.names:
                if row := self._ledger.finish(name, None, {"error": outcome.error}):
                    is_repeated = outcome.error == self._last_error
                    self._last_error = outcome.error
                    _log_row(row, "the same." if is_repeated else str(outcome.error))
                    run.failed += 1
            return
        details: dict[str, Any] = {"ms": round(latency.pipeline_ms / latency.images, 1)}
        details |= {"warnings": outcome.warnings} if outcome.warnings else {}
        for name, png in zip(outcome.names, outcome.pngs or outcome.packed().pngs, strict=True):
            if row := self._ledger.finish(name, png, details):
                for warning in outcome.warnings:
                    self._log_warning_once(row, warning)
                run.drawn += 1
                run.warned += bool(outcome.warnings)
        run.latency = run.latency + latency if run.latency else latency
        run.drawing_seconds += outcome.seconds

    def _log_warning_once(self, row_number: int, warning: str) -> None:
        if hash(warning) in self._first_warned_rows:
            self._repeat_counts[hash(warning)] += 1
        else:
            self._first_warned_rows[hash(warning)] = row_number
            _log_row(row_number, warning)


def _log_row(row_number: int, message: str) -> None:
    log.warning("Row %d: %s", row_number, format_log_text(message))


def _log_engine_sets(set_count: int, size_count: int) -> None:
    if size_count > 1:
        log.warning(
            "The rows have %d image sizes and need up to %d engine sets, each of which is built "
            "unless it is cached. For fewer, set --width and --height, or cover the sizes with "
            "`bytefusion build`'s ranges.",
            size_count,
            set_count,
        )
    elif set_count > 1:
        log.info("The rows need up to %d engine sets, each built unless it is cached", set_count)
