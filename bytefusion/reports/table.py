"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """The first row is the header. `alignment` has a `<` or a `>` for each column."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(alignment))]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(line, alignment, widths, strict=True)).rstrip()
        for line in lines
    )


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
