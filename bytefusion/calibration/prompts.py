"""Text files with a prompt on each line, for calibration, comparisons and batches."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bytefusion.errors import BytefusionError, read_lines
from bytefusion.settings import MAX_CALIBRATION_SIZE, Place
from bytefusion.store import key_of
from bytefusion.values import expanded

log = logging.getLogger(__name__)

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
_DOCUMENT_SUFFIXES = (".docx", ".doc", ".odt", ".pages", ".pdf")
_COMMENT = re.compile(r"\s*(?:#(?:#| |$)|```\w*\s*$)")  # or a Markdown fence, pasted with the rows
_MARKUP = re.compile(r"\s*(?:(?P<RTF>{\\rtf)|(?P<HTML><!doctype html|<html))", re.IGNORECASE)
# A line that starts with an option, or has one of WebUI's or of kohya's sample prompts.
_OPTION = re.compile(
    r"^--[a-z]|\s--(?:(?:negative[_-])?prompt|seed|steps|cfg[_-]scale|width|height|sampler[_-]name"
    r"|batch[_-]size|n[_-]iter|[nwhdl])[\s=]",
    re.IGNORECASE,
)


def fingerprint(prompt: str) -> str:
    """The same for prompts that the tokenizers read alike. It does not give the prompt away."""
    return key_of({"prompt": prompt.lower().split()})


def read_prompts(source: Place | Sequence[str]) -> list[str]:
    """Return a list's prompts, or a UTF-8 file's, without blank lines and comments."""
    if isinstance(source, str | os.PathLike):
        name = str(source)
        lines: Sequence[str] = list(_read_prompt_file(expanded(source)))
    else:
        name, lines = "The list of prompts", source
    if not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise BytefusionError(f"{name} is not UTF-8 text. It must hold one prompt to a line.")
    prompts = [" ".join(line.split()) for line in lines if line.strip()]
    if not 1 <= len(prompts) <= MAX_CALIBRATION_SIZE:
        raise BytefusionError(
            f"{name} holds {len(prompts):,} prompts, and must hold from 1 to "
            f"{MAX_CALIBRATION_SIZE:,}, one to a line."
        )
    return prompts


def read_prompt_lines(path: Path) -> Iterator[str]:
    """Yield the lines of any kind of prompt file. Workbooks, documents and markup are rejected."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise BytefusionError(f"{path} is a binary table. Save its sheet as CSV in UTF-8.")
    if path.suffix.lower() in _DOCUMENT_SUFFIXES:
        raise BytefusionError(f"{path} is a formatted document. Save it as plain text in UTF-8.")
    has_content = False
    for line in read_lines(path, "prompts"):
        if not has_content and line.strip():
            has_content = True
            _validate_first_line(path, line)
        yield line.removeprefix("\ufeff")  # concatenated files keep their byte order marks


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def has_options(line: str) -> bool:
    """Return whether the line sets options, as in `--prompt "a barn" --seed 7`."""
    return bool(_OPTION.search(line.strip()))


def parse_prompt_line(line: str) -> str:
    """Return the prompt on a line that is not a comment."""
    prompt = line.strip()
    if prompt.startswith("#"):
        raise BytefusionError(
            f"{prompt!r:.40} could be a comment or a hashtag. Start a comment with '# ' and a "
            "prompt with '\\#'."
        )
    return prompt.removeprefix("\\") if prompt.startswith("\\#") else prompt


def log_skipped_lines(path: Path, line_count: int) -> None:
    if line_count:
        log.info("Comment lines and repeated headers skipped in %s: %d", path.name, line_count)


def _validate_first_line(path: Path, line: str) -> None:
    if "\0" in line:
        raise BytefusionError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if markup := _MARKUP.match(line):
        raise BytefusionError(f"{path} is {markup.lastgroup} markup. Save it as plain text.")


def _read_prompt_file(path: Path) -> Iterator[str]:
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".ndjson"):
        raise BytefusionError(
            f"{path} is a table, which only batch reads. Give a .txt file of prompts, one to "
            "a line."
        )
    skipped_count = 0
    for line_number, line in enumerate(read_prompt_lines(path), 1):
        if is_comment(line) or line.strip().lower() in ("prompt", "prompts"):  # a header
            skipped_count += 1
            continue
        try:
            if "\0" in line:
                raise BytefusionError("It has a NUL character. Save the file as UTF-8 text.")
            if has_options(line):
                raise BytefusionError("It sets options, which only batch reads. Remove them.")
            yield parse_prompt_line(line)
        except BytefusionError as error:
            raise BytefusionError(f"{path}, line {line_number}: {error}") from None
    log_skipped_lines(path, skipped_count)
