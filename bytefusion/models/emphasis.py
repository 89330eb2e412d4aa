"""The weights in a prompt, as in `a (red:1.3) barn`. Any other parenthesis is text."""

from __future__ import annotations

import re
from collections.abc import Iterator

from bytefusion.errors import BytefusionError

HEAVIEST = 4

# A word that ends in a digit is matched whole, so that each character is scanned a bounded number
# of times. Of `word:2)`, _is_ratio then decides whether the integer is a weight.
_MARKS = re.compile(
    r"\\[()]|\(|(?:: *(?P<decimal>[+-]?\d*\.\d+) *"
    r"|(?:(?<!\d)|\b(?P<word>\w*\d)): *(?P<integer>[+-]?\d+\.?) *)?\)",
    re.ASCII,
)


def weighted(prompt: str) -> tuple[str, list[float]]:
    """Return the text without its weights, and each character's weight, in linear time.

    Nested weights multiply. Whether a parenthesis opens a weighted span is known only where it
    closes, so a first pass pairs the parentheses and a second one applies the weights.
    """
    pieces: list[str] = []
    span_weights: dict[int, float] = {}  # by the index in `pieces` of the opening parenthesis
    span_ends: set[int] = set()
    open_indices: list[int] = []
    for text, mark, weight in _scan_marks(prompt):
        pieces.append(text)
        if mark == "(":
            open_indices.append(len(pieces))
        elif mark.endswith(")") and not mark.startswith("\\") and open_indices:
            open_index = open_indices.pop()
            if weight is not None:
                span_weights[open_index] = weight
                span_ends.add(len(pieces))
        pieces.append(mark.removeprefix("\\"))

    text_pieces: list[str] = []
    weights: list[float] = []
    weight_stack = [1.0]
    for index, piece in enumerate(pieces):
        if index in span_weights:
            weight_stack.append(weight_stack[-1] * span_weights[index])
        elif index in span_ends:
            weight_stack.pop()
        elif piece:
            _validate_weight(weight_stack[-1])
            text_pieces.append(piece)
            weights += [weight_stack[-1]] * len(piece)
    return "".join(text_pieces), weights


def _scan_marks(prompt: str) -> Iterator[tuple[str, str, float | None]]:
    """Yield the text before each mark, the mark, and the weight that it states, if any."""
    position = 0
    for match in _MARKS.finditer(prompt):
        word = match["word"] or ""
        start = match.start() + len(word)
        number = match["decimal"] or match["integer"]
        is_weight = number is not None and not _is_ratio(word, float(number))
        weight = float(number) if is_weight else None
        yield prompt[position:start], prompt[start : match.end()], weight
        position = match.end()
    yield prompt[position:], "", None


def _is_ratio(word: str, number: float) -> bool:
    """Return whether `word:number` is a time or a ratio, like 12:30 or ar16:9 but not score_9:2."""
    return word.isdecimal() or (word != "" and abs(number) > HEAVIEST)


def _validate_weight(weight: float) -> None:
    if not abs(weight) <= HEAVIEST:  # also rejects NaN
        raise BytefusionError(
            f"A prompt has a weight of {weight:g}, and weights run from -{HEAVIEST} to "
            f"{HEAVIEST}. To keep parentheses as text, write \\( and \\)."
        )
