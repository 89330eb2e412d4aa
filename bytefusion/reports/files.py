"""Results on disk. No file is ever overwritten."""

from __future__ import annotations

import itertools
from pathlib import Path


def write_new(folder: Path, stem: str, suffix: str, content: bytes) -> Path:
    """Write under a name that no file has."""
    names = (f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
    while True:
        path = folder / next(names)
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            continue
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return path
