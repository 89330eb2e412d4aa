"""Images on disk, with their settings in the text chunk that WebUI tools read."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path

from PIL.Image import Image
from PIL.PngImagePlugin import PngInfo

from bytefusion.reports.files import write_new
from bytefusion.reports.text import CONTROL_CHARACTERS, escape_control_characters

# Readers of the format split it at these labels.
_SECTION_LABEL = re.compile(r"(Negative prompt|Steps):")


def parameters(prompt: str, negative_prompt: str | None, settings: Mapping[str, object]) -> str:
    """Return a line for the prompt, one for the negative prompt if any, and one for `settings`."""
    lines = [_format_prompt(prompt)]
    if negative_prompt is not None:
        lines.append(f"Negative prompt: {_format_prompt(negative_prompt)}")
    lines.append(", ".join(f"{name}: {_format_value(value)}" for name, value in settings.items()))
    return "\n".join(escape_control_characters(line) for line in lines)


def _format_prompt(prompt: str) -> str:
    """Return one line without section labels. Only whitespace changes, which tokenizers ignore."""
    return _SECTION_LABEL.sub(r"\1 :", " ".join(prompt.split()))


def _format_value(value: object) -> str:
    text = _SECTION_LABEL.sub(r"\1 :", str(value))
    needs_quotes = re.search('[,:"]', text) or CONTROL_CHARACTERS.search(text)
    return json.dumps(text, ensure_ascii=False) if needs_quotes else text


def attach(image: Image, text: str) -> Image:
    """Make `image.save("x.png")` write `text` with no further arguments."""
    chunks = PngInfo()
    chunks.add_text("parameters", text)
    image.info["parameters"] = text
    image.encoderinfo = {"pnginfo": chunks}
    return image


def encoded(image: Image, kind: str = "PNG", **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def stem_of(prompt: str, seed: int) -> str:
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))[:48].strip("-") or "image"
    return f"{words}-seed{seed}"


def save_new(image: Image, folder: Path, prompt: str, seed: int) -> Path:
    return write_new(folder, stem_of(prompt, seed), ".png", encoded(image))
