"""Users' text, made safe for logs and for files that people share."""

from __future__ import annotations

import os
import re
from pathlib import Path

# C0 and C1 controls, Unicode's line separators, and the surrogates of an undecodable file name.
CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_PATH_ROOT = re.compile(r"""(?<![^\s'"(=:])(?:/(?!/)|[A-Za-z]:\\)""")
_PATH_SEGMENT = re.compile(r"[^/\\\n]{1,255}[/\\]")


def escape_control_characters(text: str) -> str:
    """Replace each control character with its JSON escape sequence."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_log_text(text: str) -> str:
    """Indent continuation lines and escape controls, so that `text` cannot forge a log line."""
    return "\n    ".join(escape_control_characters(line) for line in text.split("\n"))


def shorten_path(path: Path, base_directory: Path) -> str:
    """Return `path` relative to `base_directory` if it is inside it, else its file name."""
    if not path.is_absolute():
        return path.as_posix()
    if path.is_relative_to(base_directory) and base_directory != Path(base_directory.anchor):
        return path.relative_to(base_directory).as_posix()
    return path.name


def shorten_paths(text: str, base_directory: Path) -> str:
    """Apply `shorten_path` to each absolute path in a message or a command line."""
    parts = []
    position = 0
    while root := _PATH_ROOT.search(text, position):
        end = _find_directory_end(text, root)
        directory = text[root.start() : end]
        if end > root.end():
            # The file name's end is unknown, so a placeholder stands in for it.
            directory = shorten_path(Path(directory, "_"), base_directory).removesuffix("_")
        parts += [text[position : root.start()], directory]
        position = end
    return "".join([*parts, text[position:]])


def _find_directory_end(text: str, root: re.Match[str]) -> int:
    """Return the index after the last separator of the path that starts at `root`."""
    end = root.end()
    while segment := _PATH_SEGMENT.match(text, end):
        # A space ends the path, unless it is in the name of an existing directory.
        if " " in segment[0] and not os.path.isdir(text[root.start() : segment.end()]):  # noqa: PTH112
            break
        end = segment.end()
    return end
