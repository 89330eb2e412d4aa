"""Each operation records its launches here, for whoever lists or times them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from bytefusion.engines.protocol import Work
from bytefusion.precision import Precision

# Called with the fields of a `Kernel` that follow its name.
type Listener = Callable[[Work, tuple[str, ...], str, Precision | None, str], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def record_launch(
    work: Work,
    operator: str,
    modules: Sequence[str] = (),
    dtype: torch.dtype | None = None,
    library: str = "",
) -> None:
    if listener := _listener.get():
        precision = next((p for p in Precision if p.dtype == dtype), None)
        listener(work, tuple(modules), operator, precision, library)


@contextmanager
def listen_to_launches(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
