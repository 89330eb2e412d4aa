"""Splits the lines of a CSV or TSV file into records, recovering from unbalanced quotes."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from bytefusion.calibration.prompts import is_comment


@dataclass(frozen=True)
class Record:
    text: str  # as in the file
    values: list[str] | None  # None for a comment, or if its quotes are unbalanced


def read_records(
    lines: Iterator[str], separator: str, column_count: int, is_tsv: bool
) -> Iterator[Record]:
    """Yield each record. The lines that an unbalanced quote consumed are read again.

    TSV has no quoting, but spreadsheets and pandas quote it like CSV. So a TSV line is taken
    literally unless it is valid in that form.
    """
    pending: deque[str] = deque()
    consumed: list[str] = []

    def read_line() -> str:
        return pending.popleft() if pending else next(lines, "")

    def iterate_record_lines() -> Iterator[str]:
        yield consumed[0]
        while line := read_line():
            consumed.append(line)
            yield line

    while first_line := read_line():
        if is_comment(first_line):
            yield Record(first_line, None)
            continue
        consumed[:] = [first_line]
        reader = csv.reader(
            iterate_record_lines(), delimiter=separator, strict=True, skipinitialspace=True
        )
        try:
            values = next(reader)
        except csv.Error:
            values = None
        if values is None or (is_tsv and _are_complete_rows(consumed, values, column_count)):
            pending.extendleft(reversed(consumed[1:]))
            yield Record(first_line, first_line.split(separator) if is_tsv else None)
        else:
            yield Record("".join(consumed), values)


def _are_complete_rows(lines: list[str], values: list[str], column_count: int) -> bool:
    """Return whether literal quotes joined the cells of complete TSV rows into `values`."""
    is_joined = len(lines) > 1 or len(values) != column_count
    has_all_tabs = all(line.count("\t") == column_count - 1 for line in lines)
    return column_count > 1 and is_joined and has_all_tabs
