"""The output folder: which images it has, which it still needs, and its manifest.

A row is done when a complete file has its name, or has one of its hashes in the manifest. The rows
wait in a temporary SQLite database, which sorts them on disk.
"""

from __future__ import annotations

import itertools
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bytefusion.errors import BytefusionError, writing
from bytefusion.workflows.batch.paths import format_source, shorten_entry_paths
from bytefusion.workflows.batch.plan import PlannedImage, Setup, Task, Wanted

MANIFEST = "manifest.jsonl"
_PNG_END = b"IEND\xaeB`\x82"

_TABLES = """
    PRAGMA cache_size = -256;
    PRAGMA journal_mode = OFF;
    CREATE TABLE earlier (image TEXT, source TEXT, entry TEXT, request_hash TEXT,
                          result_hash TEXT, PRIMARY KEY (image, source));
    CREATE INDEX request_hashes ON earlier (request_hash);
    CREATE INDEX result_hashes ON earlier (result_hash);
    CREATE TABLE rows (row INTEGER PRIMARY KEY, image TEXT UNIQUE, stem TEXT, entry TEXT,
                       setup TEXT, finished INTEGER);
    CREATE INDEX stems ON rows (stem);
"""


@contextmanager
def ledger_of(folder: Path, prompts: Path, base_directory: Path) -> Iterator[Ledger]:
    """`base_directory` is where the rows' relative paths start."""
    with ExitStack() as stack:
        with writing(folder, "--output-dir"):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / ".batch.lock", blocking=False))
            except Timeout:
                raise BytefusionError(f"Another batch is writing to {folder}.") from None
        # Its readers and the writer's thread share it, which SQLite allows.
        tables = stack.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
        tables.executescript(_TABLES)
        yield Ledger(folder, prompts, base_directory, tables)


class Ledger:
    def __init__(
        self, folder: Path, prompts: Path, base_directory: Path, tables: sqlite3.Connection
    ) -> None:
        self.manifest = folder / MANIFEST
        self._folder, self._sql = folder, tables.execute
        self._source = format_source(prompts, folder)
        self._base_directory = base_directory
        for entry in self._earlier():
            hashes = entry.get("request_hash"), entry.get("result_hash")
            values = entry["image"], entry["source"], json.dumps(entry), *hashes
            self._sql("REPLACE INTO earlier VALUES (?, ?, ?, ?, ?)", values)
        self.had_images = any(folder.glob("*.png"))

    def add(self, row: int, labels: Mapping[str, Any], image: PlannedImage) -> bool:
        """Return whether the row's image is there already. Equal rows get a file each."""
        setup, stem = image.setup, image.format_stem(image.request_hash)
        name = self._choose_name(stem)
        existing_name = self._find_image(image, name)
        entry = {"row": row, "source": self._source, "image": existing_name or name, **labels}
        entry |= {"prompt": image.prompt, "seed": image.seed, **setup.options}
        entry.pop("batch_size", None)  # which need not be that of the run that drew it
        if setup.loras:
            entry["lora"] = [f"{path}:{weight:g}" for path, weight in setup.loras]
        entry |= {"request_hash": image.request_hash, "result_hash": image.result_hash}
        for (text,) in self._sql("SELECT entry FROM earlier WHERE image = ?", (existing_name,)):
            # These describe the run that generated the image, which may have had another device.
            earlier = json.loads(text)
            entry |= {
                key: earlier[key] for key in earlier.keys() & {"ms", "warnings", "result_hash"}
            }
        is_done = existing_name is not None
        shared = None if is_done else json.dumps(asdict(setup), default=str)
        values = row, entry["image"], stem, self._serialize(entry), shared, is_done
        self._sql("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)
        return is_done

    def refuse(self, row: int, labels: Mapping[str, Any], error: str) -> None:
        entry = self._serialize({"row": row, "source": self._source, **labels, "error": error})
        self._sql("INSERT INTO rows (row, entry, finished) VALUES (?, ?, 1)", (row, entry))

    def find_legacy_image(self, image: PlannedImage) -> str | None:
        """Return the name under which release 0.1.0 saved the image, if it did.

        That name omits the model's configuration. So the first run that finds the file records
        its hashes in the manifest, and from then on they must match.
        """
        copy_number = self._count_copies(image.format_stem(image.request_hash)) + 1
        for legacy_hash in image.compute_legacy_hashes():
            name = _format_name(image.format_stem(legacy_hash), copy_number)
            mismatch = self._sql(
                "SELECT 1 FROM earlier WHERE image = ? AND request_hash != ? AND result_hash != ?",
                (name, image.request_hash, image.result_hash),
            )
            if not mismatch.fetchone() and self._is_available(name):
                return name
        return None

    def _find_image(self, image: PlannedImage, name: str) -> str | None:
        if not self.had_images:
            return None
        if _is_complete_png(self._folder / name):
            return name
        matches = self._sql(
            "SELECT image FROM earlier WHERE request_hash = ? OR result_hash = ? ORDER BY rowid",
            (image.request_hash, image.result_hash),
        )
        for (earlier_name,) in matches.fetchall():
            if self._is_available(earlier_name):
                return str(earlier_name)
        return self.find_legacy_image(image)

    def _choose_name(self, stem: str) -> str:
        copy_numbers = itertools.count(self._count_copies(stem) + 1)
        names = (_format_name(stem, copy_number) for copy_number in copy_numbers)
        return next(name for name in names if not self._is_assigned(name))

    def _count_copies(self, stem: str) -> int:
        return int(self._sql("SELECT count(*) FROM rows WHERE stem = ?", (stem,)).fetchone()[0])

    def _is_assigned(self, name: str) -> bool:
        return bool(self._sql("SELECT 1 FROM rows WHERE image = ?", (name,)).fetchone())

    def _is_available(self, name: str) -> bool:
        return not self._is_assigned(name) and _is_complete_png(self._folder / name)

    def _serialize(self, entry: Mapping[str, Any]) -> str:
        return json.dumps(shorten_entry_paths(entry, self._base_directory))

    def tasks(self, size: int) -> Iterator[Task]:
        """Sorted by group, as each setup's text starts with it."""
        waiting = self._sql(
            "SELECT setup, image, entry FROM rows WHERE NOT finished ORDER BY setup, row"
        )
        for text, alike in itertools.groupby(waiting, lambda found: found[0]):
            setup = Setup(**json.loads(text))
            setup = replace(setup, loras=tuple((Path(p), weight) for p, weight in setup.loras))
            entries = (json.loads(entry) for _, _, entry in alike)
            images = (Wanted(own["image"], own["prompt"], own["seed"]) for own in entries)
            while together := tuple(itertools.islice(images, size)):
                yield Task(setup, together)

    def unfinished(self) -> Iterator[str]:
        while found := self._sql("SELECT image FROM rows WHERE NOT finished LIMIT 1000").fetchall():
            yield from (image for (image,) in found)

    def finish(self, name: str, png: bytes | None, details: Mapping[str, Any]) -> int | None:
        """Records an image, or with none its error. Returns its row, or None if it was finished."""
        found = self._sql("SELECT row, entry FROM rows WHERE image = ? AND NOT finished", (name,))
        for row, text in found.fetchall():
            entry = json.loads(text) | shorten_entry_paths(details, self._base_directory)
            if png is None:
                for key in ("image", "request_hash", "result_hash"):
                    del entry[key]
            with writing(self._folder, "--output-dir"):
                if png is not None:
                    self._write(self._folder / name, [png])
                with self.manifest.open("ab") as file:
                    file.write(_line(entry))
            values = json.dumps(entry), row
            self._sql("UPDATE rows SET entry = ?, finished = 1, setup = NULL WHERE row = ?", values)
            return int(row)
        return None

    def write_manifest(self) -> None:
        """This file's rows in order, and then the folder's other images."""
        ours = self._sql("SELECT entry FROM rows WHERE finished ORDER BY row")
        others = self._sql(
            "SELECT entry FROM earlier WHERE source != ? OR NOT EXISTS "
            "(SELECT 1 FROM rows WHERE rows.image = earlier.image) ORDER BY rowid",
            (self._source,),
        )
        earlier = (json.loads(text) for (text,) in others)
        entries = itertools.chain(
            (json.loads(text) for (text,) in ours),
            (own | {"row": None} if own["source"] == self._source else own for own in earlier),
        )
        with writing(self._folder, "--output-dir"):
            self._write(self.manifest, map(_line, entries))

    def _earlier(self) -> Iterator[dict[str, Any]]:
        if not self.manifest.exists():
            return
        with self.manifest.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    entry = json.loads(line)
                    image = entry["source"] and entry.get("image")
                    kept = image and _is_complete_png(self._folder / image)
                    if kept and "request_hash" not in entry:
                        entry = self._migrate_entry(entry)
                except (ValueError, KeyError, TypeError):
                    torn = not line.endswith(b"\n") and b'{"row":'.startswith(line[:7].strip(b"\0"))
                    if torn or not line.strip():
                        continue
                    raise BytefusionError(
                        f"Line {number} of {self.manifest} is not from a batch. Move that file "
                        "away, or choose another --output-dir."
                    ) from None
                if kept:
                    yield entry

    def _migrate_entry(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Remove the absolute paths from an entry that release 0.1.0 wrote."""
        prompt_file = Path(os.path.normpath(self._folder / entry["source"]))
        source = format_source(prompt_file, self._folder)
        return shorten_entry_paths(entry, prompt_file.parent) | {"source": source}

    def _write(self, path: Path, parts: Iterable[bytes]) -> None:
        partial = self._folder / ".batch.partial"
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _line(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _format_name(stem: str, copy_number: int) -> str:
    return f"{stem}.png" if copy_number == 1 else f"{stem}-{copy_number}.png"


def _is_complete_png(path: Path) -> bool:
    """Return False for a file that is absent, or empty or truncated by an interrupted copy."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_PNG_END), 0))
        if file.read() == _PNG_END:
            return True
        file.seek(0)
        return _PNG_END in file.read()  # some editors append data, and their work must be kept
