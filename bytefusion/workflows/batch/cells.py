"""The settings that a row may have, and their values as people write them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.reports.text import CONTROL_CHARACTERS
from bytefusion.values import expanded, lora_of, size_from


def _text(value: object, _folder: Path) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    if "\0" in value:
        raise ValueError("text without NUL characters")
    return value


def _whole(value: object, _folder: Path) -> int:
    # pandas writes 7.0 in a column with gaps. 1.23457E+12 has lost digits, so it is refused.
    if not (digits := re.fullmatch(r"(-?[0-9]{1,30})([.,]00?)?", str(value).strip())):
        raise ValueError("a whole number")
    return int(digits[1])


def _real(value: object, _folder: Path) -> float:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        raise ValueError("a number") from None


def _parse_path(value: object, directory: Path) -> str:
    path = _text(value, directory)
    if CONTROL_CHARACTERS.search(path):
        raise ValueError("a path without line breaks or control characters")
    return path


def _file(value: object, folder: Path) -> str:
    return str(folder / expanded(_parse_path(value, folder)))


def _lora(value: object, folder: Path) -> tuple[Path, float]:
    return lora_of(_parse_path(value, folder), folder)


def _several(one: Callable[[object, Path], Any]) -> Callable[[object, Path], list[Any]]:
    def read(value: object, folder: Path) -> list[Any]:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(";") if item.strip()]
        return [one(item, folder) for item in (value if isinstance(value, list) else [value])]

    return read


REALS = ("guidance_scale", "guidance_rescale", "strength", "refiner_start")
COLUMNS: dict[str, Callable[[object, Path], Any]] = {
    **dict.fromkeys(("prompt", "negative_prompt", "prompt_2", "negative_prompt_2"), _text),
    **dict.fromkeys(("seed", "steps", "width", "height"), _whole),
    **dict.fromkeys(("size", "scheduler", "timestep_spacing"), _text),
    **dict.fromkeys(REALS, _real),
    **dict.fromkeys(("input_image", "mask"), _file),
    "lora": _several(_lora),
    "control_image": _several(_file),
    "controlnet_scale": _several(_real),
}
FIELDS = {name: name for name in COLUMNS}


def is_label(column: str) -> bool:
    """Such a column only goes to the manifest."""
    return column == "id" or column.startswith("note")


def settings_of(cells: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """`size` becomes a width and a height. Relative paths start at `folder`."""
    found = {}
    for name, value in cells.items():
        if value is not None and not is_label(name):
            try:
                found[name] = COLUMNS[name](value, folder)
            except ValueError as error:
                raise BytefusionError(f"{name} must be {error}, not {value!r:.60}.") from None
    if not found.get("prompt", "").strip():
        raise BytefusionError("It has no prompt.")
    if re.match(r"\s*--prompt[\s=]", found["prompt"]):
        raise BytefusionError(
            "Its prompt is a line of WebUI's options. Put those in a .txt file with no header."
        )
    if "size" in found:
        if found.keys() & {"width", "height"}:
            raise BytefusionError("Give it a size, or a width and a height, not both.")
        found["width"], found["height"] = size_from(found.pop("size"))
    return found
