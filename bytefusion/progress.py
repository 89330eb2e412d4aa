"""Progress of long jobs on standard error: a bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any, Self

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 15


class ProgressLog:
    """Prints at most one line per LOG_INTERVAL_SECONDS. `n`, `total` and `update` are as tqdm's."""

    def __init__(self, title: str, total: int, done: int) -> None:
        self.n = done
        self.total = total
        self._title = title
        self._initial_count = done
        self._start_time = monotonic()
        self._last_line_time = self._start_time

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        return None

    def update(self, count: int = 1) -> None:
        self.n += count
        now = monotonic()
        if now - self._last_line_time < LOG_INTERVAL_SECONDS:
            return
        self._last_line_time = now
        line = f"{self._title}: {self.n} of {self.total}"
        if self._initial_count < self.n < self.total:
            seconds_per_item = (now - self._start_time) / (self.n - self._initial_count)
            line += f", {tqdm.format_interval(seconds_per_item * (self.total - self.n))} left"
        print(line, file=sys.stderr, flush=True)


def progress_bar(title: str, total: int, done: int = 0) -> Any:
    """Return a progress reporter for `total` items. It prints nothing for a short job."""
    if not sys.stderr.isatty():
        return ProgressLog(title, total, done)
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        leave=False,
        delay=0.5,
        mininterval=0.2,
        bar_format="{desc}: {percentage:3.0f}%|{bar:24}| {n_fmt}/{total_fmt}, {remaining} left",
    )


def counted[Item](items: Iterable[Item], bar: Any) -> Iterator[Item]:
    for item in items:
        bar.update()
        yield item
