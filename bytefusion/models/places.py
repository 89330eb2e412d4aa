"""From what an option names to a file, or to a folder here or from the Hub."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import ALIASES, DEMO
from bytefusion.models.files import (
    CONFIG,
    PICKLES,
    SCHEDULE,
    create_quantized_error,
    listing,
    read_json,
)
from bytefusion.models.header import Header, read_header
from bytefusion.models.kinds import Kind, kind_of_file, kind_of_folder, require_kind
from bytefusion.models.part import Part
from bytefusion.models.stored import COMPILED_FORMATS
from bytefusion.settings import Place
from bytefusion.values import expanded

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".safetensors", ".sft", ".gguf", *PICKLES, *COMPILED_FORMATS)


@dataclass(frozen=True)
class Wanted:
    option: str
    kinds: Collection[Kind]
    # From a folder's name, its files and whether FP16 is preferred, the files that we read.
    select: Callable[[str, Collection[str], bool], list[str]]


@dataclass(frozen=True)
class Folder:
    name: str  # never a path
    root: Path
    files: list[str]  # those that we read

    def part(self, folder: str) -> Part:
        """`folder` is empty for a network at the root."""
        own = [name for name in self.files if name.rpartition("/")[0] == folder]
        config = next((n for n in own if n == SCHEDULE or Path(n).name == CONFIG), None)
        content = read_json(self.root / config) if config else {}
        part = Part(content, tuple(self.root / name for name in own))
        quantization = content.get("quantization_config")
        if part.weight_files and isinstance(quantization, dict):
            method = quantization.get("quant_method", "an unnamed method")
            evidence = f"its {config} has a quantization_config for {method}"
            raise create_quantized_error(self.root, evidence)
        for header in map(read_header, part.weight_files):
            header.require_floats()
            header.warn_of_conflicting_aliases()
        return part


def locate(place: Place, wanted: Wanted) -> Folder | Header:
    if place not in ("demo", *ALIASES) and (path := _path(place)).is_file():
        header = read_header(path.absolute())  # not resolved: a link's target may have no suffix
        require_kind(str(place), kind_of_file(header), wanted.option, wanted.kinds)
        header.require_floats()
        if path.suffix.lower() != ".safetensors":
            raise BytefusionError(
                f"{place} is a safetensors file. Rename it to end in .safetensors."
            )
        header.warn_of_conflicting_aliases()
        return header
    return locate_folder(place, wanted)


def locate_folder(place: Place, wanted: Wanted) -> Folder:
    text, path = str(place), DEMO if place == "demo" else _path(place)
    repository = ALIASES.get(text, text)

    def select(root: Path, files: Collection[str], prefer_fp16: bool = True) -> list[str]:
        require_kind(text, kind_of_folder(root), wanted.option, wanted.kinds)
        return wanted.select(text, files, prefer_fp16)

    if place not in ALIASES and text and path.is_dir():
        root = path.resolve()
        return Folder(root.name, root, select(root, listing(root), prefer_fp16=False))
    if path.is_file() and place not in ALIASES:
        raise BytefusionError(f"{text} is a file, and {wanted.option} takes a diffusers folder.")
    if text.lower().endswith(_FILE_ENDINGS):
        raise BytefusionError(f"There is no file {text}. Check the path given to {wanted.option}.")
    if isinstance(place, str) and _HUB_ID.fullmatch(repository):
        from bytefusion.models.hub import fetch

        return Folder(text, *fetch(repository, wanted.option, select))
    names = f"one of {', '.join(ALIASES)}, demo, " * (wanted.option == "--model")
    file = ", a .safetensors file" * (wanted.option != "--model-config")
    raise BytefusionError(
        f"There is no model {text!r}. Give {wanted.option} {names}a Hub id (owner/name){file} "
        "or a diffusers folder."
    )


def _path(place: Place) -> Path:
    try:
        path = expanded(place)
        path.exists()
    except (TypeError, OSError) as error:
        raise BytefusionError(f"{place!r:.80} is not a path that can be read ({error}).") from error
    return path
