"""Reads a file of prompts, as text, CSV, TSV or JSON Lines, one row at a time."""

from __future__ import annotations

import csv
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bytefusion.calibration.prompts import (
    has_options,
    is_comment,
    log_skipped_lines,
    parse_prompt_line,
    read_prompt_lines,
)
from bytefusion.errors import BytefusionError
from bytefusion.workflows.batch.cells import is_label
from bytefusion.workflows.batch.columns import (
    ColumnSelector,
    find_similar_setting,
    is_known_column,
    normalize_column_name,
)
from bytefusion.workflows.batch.records import Record, read_records
from bytefusion.workflows.batch.webui import parse_option_line

log = logging.getLogger(__name__)

NumberedLines = Iterator[tuple[int, str]]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # with one column, a spreadsheet need not quote commas
_MAX_TITLE_LINES = 5


@dataclass(frozen=True)
class Row:
    number: int  # as an editor or a spreadsheet shows it
    cells: dict[str, Any]  # settings and labels
    error: str | None = None
    warning: str | None = None
    extra_cells: dict[str, Any] = field(default_factory=dict)  # of all other columns
    skipped_count: int = 0  # of the comments and repeated headers above it


@dataclass(frozen=True)
class _Header:
    line_number: int
    separator: str
    names: list[str]  # empty for a column without a heading
    has_spaces: bool  # after its separators


def read_rows(path: Path, columns: ColumnSelector) -> Iterator[Row]:
    """Yield all but blank rows and comments. A fault of the whole file is raised."""
    skipped_count = 0
    for row in _parse_file(path, columns):
        if row is None:
            skipped_count += 1
        else:
            yield replace(row, skipped_count=skipped_count)
    log_skipped_lines(path, skipped_count)
    columns.warn_of_unmatched_options()


def _parse_file(path: Path, columns: ColumnSelector) -> Iterator[Row | None]:
    """Yield None for each line that is skipped although it is not blank."""
    suffix = path.suffix.lower()
    lines: NumberedLines = enumerate(read_prompt_lines(path), 1)
    for numbered_line in lines:
        if is_comment(numbered_line[1]):
            yield None
        elif not _is_blank(numbered_line[1]):
            break
    else:
        return
    line_number, first_line = numbered_line
    all_lines = itertools.chain([numbered_line], lines)

    if suffix in _JSON_SUFFIXES or re.match(r'\s*{\s*"\w+"\s*:', first_line):
        if first_line.lstrip().startswith("[") or first_line.strip() == "{":
            raise BytefusionError(
                f"{path} is one JSON array or object. Put each row on a line of its own."
            )
        for number, line in all_lines:
            if line.strip():
                yield None if is_comment(line) else _parse_json_row(number, line, columns)
    elif suffix in _TABLE_SUFFIXES or columns.prompt_column:
        yield from _parse_table(path, _find_header(path, all_lines, columns), lines, columns)
    elif header := _parse_text_header(path, line_number, first_line, columns):
        yield from _parse_table(path, header, lines, columns)
    else:
        for number, line in all_lines:
            if line.strip():
                yield None if is_comment(line) else _parse_text_row(number, line)


def _is_blank(line: str) -> bool:
    return not line.strip(_SEPARATORS + ' "\n')


def _find_header(path: Path, lines: NumberedLines, columns: ColumnSelector) -> _Header:
    """Consume `lines` up to the header, which a few title lines may precede."""
    titles: list[tuple[int, str]] = []
    content_lines = (numbered_line for numbered_line in lines if not _is_blank(numbered_line[1]))
    for line_number, line in itertools.islice(content_lines, _MAX_TITLE_LINES + 1):
        if header := _parse_header(line_number, line, columns):
            for title in titles:
                log.warning("Line %d is above the header, so it is skipped: %.60r", *title)
            return header
        titles.append((line_number, line.strip()))
    raise BytefusionError(
        f"{path} has no {columns.prompt_column or 'prompt'} column: its first row is "
        f"{titles[0][1]!r:.80}. Name the columns in the first row, choose one with "
        "--prompt-column, or use .txt for plain prompts."
    )


def _parse_header(line_number: int, line: str, columns: ColumnSelector) -> _Header | None:
    for separator in _SEPARATORS:
        cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
        names = [normalize_column_name(cell) for cell in cells]
        prompt_column = columns.find_prompt_column(names)
        if prompt_column is None:
            continue
        has_spaces = f"{separator} " in line
        has_setting = any(
            is_known_column(name) or find_similar_setting(name)
            for name in names
            if name != prompt_column
        )
        is_prose = has_spaces and not has_setting and names[0] != prompt_column
        if is_prose and not columns.prompt_column:  # such as "a sign, prompt, in neon"
            return None
        names[0] = names[0] or "note_index"  # pandas leaves it without a name
        return _Header(
            line_number, separator if len(names) > 1 else _NO_SEPARATOR, names, has_spaces
        )
    return None


def _parse_text_header(
    path: Path, line_number: int, line: str, columns: ColumnSelector
) -> _Header | None:
    """Return the header of a file whose suffix does not say that it is a table."""
    header = _parse_header(line_number, line, columns)
    if header is None or header.separator == "\t":
        return header
    if "prompt" not in header.names:
        return None
    unknown_names = [name for name in header.names if name and not is_known_column(name)]
    if unknown_names and not any(map(find_similar_setting, unknown_names)):
        raise BytefusionError(
            f"Line {line_number} of {path} could be a prompt or a header: {line.strip()!r:.80}. "
            "For a table, add --prompt-column prompt. For plain prompts, put a line with only "
            "the word prompt above it."
        )
    return header


def _parse_text_row(number: int, line: str) -> Row:
    try:
        if has_options(line):
            return Row(number, parse_option_line(line))
        return Row(number, {"prompt": parse_prompt_line(line)})
    except BytefusionError as error:
        return Row(number, {}, str(error))


def _parse_json_row(number: int, line: str, columns: ColumnSelector) -> Row:
    try:
        content = json.loads(line, parse_constant=lambda text: None if text == "NaN" else text)
    except (ValueError, RecursionError) as error:
        return Row(number, {}, f"It is not JSON: {getattr(error, 'msg', 'too large')}.")
    if isinstance(content, str):
        return Row(number, {"prompt": content})
    if not isinstance(content, dict):
        return Row(number, {}, 'It is not an object such as {"prompt": "a red barn"}.')
    values = {normalize_column_name(name): value for name, value in content.items()}
    values = {name: value for name, value in values.items() if value != "" or "prompt" in name}
    # Read again as pairs, in which a key that is there twice still shows.
    names = [normalize_column_name(name) for name, _ in json.loads(line, object_pairs_hook=list)]
    try:
        selected = columns.select_columns(names, "It")
    except BytefusionError as error:
        labels = {name: value for name, value in values.items() if is_label(name)}
        return Row(number, labels, str(error))
    return _create_row(number, values, selected)


def _create_row(number: int, values: Mapping[str, Any], selected: Mapping[str, str]) -> Row:
    cells = {selected[name]: value for name, value in values.items() if name in selected}
    extra_cells = {name: value for name, value in values.items() if name and name not in selected}
    return Row(number, cells, extra_cells=extra_cells)


def _parse_table(
    path: Path, header: _Header, lines: NumberedLines, columns: ColumnSelector
) -> Iterator[Row | None]:
    selected = columns.select_columns([name for name in header.names if name], f"{path}'s header")
    is_tsv = header.separator == "\t" or (
        header.separator == _NO_SEPARATOR and path.suffix.lower() == ".tsv"
    )
    texts = (line for _, line in lines)
    records = read_records(texts, header.separator, len(header.names), is_tsv)
    for number, record in enumerate(records, header.line_number + 1):
        if is_comment(record.text):
            yield None
        elif record.values is None:
            yield Row(number, {}, 'Its quotes do not pair up. Write a quote within quotes as "".')
        elif [*map(normalize_column_name, record.values)] == header.names:
            yield None
        elif selected.get(header.names[0]) == "prompt" and record.text.startswith("#"):
            fix = "Start a comment with '# ', or quote the prompt."
            yield Row(number, {}, f"It could be a comment or a hashtag. {fix}")
        elif any(map(str.strip, record.values)):
            yield _parse_table_row(number, record, header, selected)


def _parse_table_row(
    number: int, record: Record, header: _Header, selected: Mapping[str, str]
) -> Row:
    values = [value.strip() for value in record.values or []]
    pairs = itertools.zip_longest(header.names, values, fillvalue="")
    named_values = {name: value for name, value in pairs if value}
    row = _create_row(number, named_values, selected)
    fix = f"Quote a cell that has {header.separator!r}"
    if "" in named_values:
        return replace(row, error=f"{named_values['']!r:.40} is under no heading. {fix}.")
    # Editors strip trailing tabs, and prompts have none, so a short TSV row is unambiguous.
    if header.separator == "\t":
        return row
    column_count = max(index for index, name in enumerate(header.names, 1) if name)
    for index, (name, value) in enumerate(zip(header.names, values[:-1], strict=False)):
        is_prompt = "prompt" in selected.get(name, "")
        is_quoted = '"' + value.replace('"', '""') + '"' in record.text
        next_value = values[index + 1]
        # An unquoted separator in a prompt moves the prompt's rest into the next column.
        if not (is_prompt and value and next_value) or is_quoted:
            continue
        if _is_text(next_value) or "prompt" in selected.get(header.names[index + 1], ""):
            reading = f"{next_value!r:.40} is read as {header.names[index + 1]}"
            if not column_count <= len(values) <= len(header.names):
                counts = f"It has {len(values)} of {column_count} cells"
                return replace(row, error=f"{counts}, and {reading}. {fix}, or complete the row.")
            if not header.has_spaces and f"{value}{header.separator} {next_value}" in record.text:
                row = replace(row, warning=f"{reading}, not as part of {name}. {fix}.")
    return row


def _is_text(value: str) -> bool:
    """Return False for a number or a size, which is not the rest of a prompt in a setting."""
    return not re.fullmatch(r"[-+\d.,xX ]+", value)
