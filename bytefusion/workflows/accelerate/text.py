"""A text encoder's output, as far as its engine computes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from bytefusion.errors import BytefusionError


def _refuse(what: str) -> NoReturn:
    raise BytefusionError(
        f"An accelerated text encoder does not compute {what}. It gives hidden_states[-2], the "
        "states before that and, if it is the second, text_embeds. Use a stock one for the rest."
    )


class _LastState:
    """The pipelines read its `ndim`, to tell it from a pooled state."""

    ndim = 3

    def _used(*_: Any, **__: Any) -> NoReturn:
        _refuse("last_hidden_state")

    __getattr__ = __getitem__ = __add__ = __mul__ = _used
    __torch_function__ = classmethod(_used)


@dataclass(frozen=True)
class HiddenStates:
    layers: int
    penultimate: Tensor
    skipping: Callable[[int], Tensor]  # runs the encoder again, without that many layers

    def __len__(self) -> int:
        return self.layers + 1

    def __getitem__(self, index: int) -> Tensor:
        if not isinstance(index, int) or index in (-1, self.layers):
            _refuse(f"hidden_states[{index}]")
        if not -len(self) <= index < len(self):
            raise BytefusionError(
                f"This text encoder has {self.layers} layers, so no hidden_states[{index}]. "
                f"clip_skip can be {self.layers - 1} at the most."
            )
        skip = self.layers - 1 - index % len(self)
        return self.skipping(skip) if skip else self.penultimate


@dataclass(frozen=True)
class TextOutput:
    hidden_states: HiddenStates
    text_embeds: Tensor | None

    @property
    def last_hidden_state(self) -> NoReturn:
        _refuse("last_hidden_state")

    @property
    def pooler_output(self) -> NoReturn:
        _refuse("pooler_output")

    def __getitem__(self, key: int | str) -> Any:
        if key == 0:
            return _LastState() if self.text_embeds is None else self.text_embeds
        if key in (-1, 2):
            return self.hidden_states
        return getattr(self, key) if isinstance(key, str) else _refuse(f"output {key}")
