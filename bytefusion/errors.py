"""The one error type that callers need to catch."""

from __future__ import annotations

import errno
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # how surrogateescape decodes an invalid byte


class BytefusionError(Exception):
    """A failure that the user can act on. The message holds the cause and the fix."""


@contextmanager
def writing(path: Path, option: str) -> Iterator[None]:
    """Explain a failure to write under `path`, which the user can move with `option`."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full" if full else error.strerror or str(error)
        fix = "Free some space, or choose" if full else "Choose"
        raise BytefusionError(
            f"Cannot write to {path}: {cause}. {fix} another place with {option}."
        ) from error


def read_text(path: Path, what: str) -> str:
    return "".join(read_lines(path, what))


def read_lines(path: Path, what: str) -> Generator[str]:
    """Yield the lines of a user's UTF-8 file. `what` names its content in an error."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line_number, line in enumerate(file, 1):
                if invalid := _ESCAPED_BYTE.search(line):
                    raise BytefusionError(
                        f"{path} is not UTF-8 text: line {line_number} has the byte "
                        f"0x{ord(invalid[0]) & 0xFF:02X}. Save it as UTF-8."
                    )
                yield line
    except OSError as error:
        raise BytefusionError(f"Cannot read {what} from {path}: {error.strerror}.") from error


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise BytefusionError(
            f"This needs bytefusion's [{extra}] extra, as {missing[0]} is not installed. "
            f'In its folder, run: pip install ".[{extra}]"'
        )


@contextmanager
def blaming(failure: str) -> Iterator[None]:
    """Put `failure`, which names the module, before a library's own error."""
    try:
        yield
    except (BytefusionError, OSError):
        raise
    except Exception as error:  # each back end's library has exception types of its own
        raise BytefusionError(
            f"{failure}: {str(error).strip() or type(error).__name__}\n"
            "Run `bytefusion doctor`, or try --low-vram, another --backend or a smaller image."
        ) from error
