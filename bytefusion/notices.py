"""Messages about one image. They go to the log, or to whoever asked for that image."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

notices = logging.getLogger(__name__)
_listener: ContextVar[list[str] | None] = ContextVar("listener", default=None)


@contextmanager
def collected() -> Iterator[list[str]]:
    """This thread's warnings, which then stay out of the log, as they quote prompts."""
    warnings: list[str] = []
    with_them = _listener.set(warnings)
    try:
        yield warnings
    finally:
        _listener.reset(with_them)


def in_fields(message: object, fields: Mapping[str, str]) -> str:
    """With the options that a request or a row sets spelt as it does: `input_image` as `image`."""
    return re.sub(
        r"(?<![\w/.-])--([a-z0-9-]*[a-z0-9])",
        lambda option: fields.get(option[1].replace("-", "_"), option[0]),
        str(message),
    )


def _for_the_log(record: logging.LogRecord) -> bool:
    if (warnings := _listener.get()) is not None and record.levelno >= logging.WARNING:
        warnings.append(record.getMessage())
    return warnings is None


notices.addFilter(_for_the_log)
