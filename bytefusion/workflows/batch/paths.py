"""Keeps absolute local paths out of the manifest, which people share with the images."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bytefusion.reports.text import shorten_path, shorten_paths
from bytefusion.store import key_of
from bytefusion.workflows.batch.plan import PICTURES


def format_source(prompt_file: Path, output_directory: Path) -> str:
    """Return the prompt file's path from `output_directory`, so that both can move together.

    If that path would pass through the root, it would show the absolute one. Then a hash of the
    file's directory stands in for it, so that two files with one name stay apart.
    """
    prompt_file = Path(os.path.normpath(prompt_file))
    output_directory = Path(os.path.normpath(output_directory))
    if prompt_file.parts[:2] == output_directory.parts[:2]:
        return os.path.relpath(prompt_file, output_directory)
    return f"{key_of({'directory': str(prompt_file.parent)})}/{prompt_file.name}"


def shorten_entry_paths(entry: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return the manifest entry with each path relative to `base_directory`, or as a file name."""

    def shorten_value(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shorten_value(name, item) for item in value]
        if name in ("error", "warnings"):
            return shorten_paths(value, base_directory)
        return shorten_path(Path(value), base_directory)

    names = entry.keys() & {*PICTURES, "lora", "error", "warnings"}
    return {**entry, **{name: shorten_value(name, entry[name]) for name in names}}
