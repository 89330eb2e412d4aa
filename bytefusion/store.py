"""The artifact cache. An artifact is a folder, named by a hash of all that made it."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from bytefusion.errors import BytefusionError, writing
from bytefusion.settings import Place
from bytefusion.values import expanded

log = logging.getLogger(__name__)

MANIFEST_FORMAT = 1
MANIFEST = "manifest.json"
KINDS = ("statistics", "onnx", "references", "engines", "weights")
KEPT_VARIANTS = 3
_IN_USE_SECONDS = 60  # another run may have obtained it, and not yet read it
_FOLDER_NAME = re.compile(r".+-[0-9a-f]{16}(\.partial|\.progress)?")

Json = Mapping[str, Any]


def key_of(inputs: Json) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file's content, or leave it unchanged on failure.

    A symbolic link is followed and permissions are kept. A device or a pipe is written directly.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        with suppress(OSError):  # the file is new, or its file system has no permissions
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Artifact:
    kind: str
    folder: Path
    details: Json  # what its maker had to say about it

    @property
    def path(self) -> Path:
        """The main file, which is the first by name, or the folder if it holds none."""
        return next(iter(_payload(self.folder)), self.folder)

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in _payload(self.folder))


@dataclass(frozen=True)
class Entry:
    """A folder in the cache, finished or not."""

    kind: str
    folder: Path
    bytes: int
    last_used: float
    finished: bool


class Store:
    def __init__(
        self,
        cache_dir: Place | None = None,
        onnx_dir: Place | None = None,
        engine_dir: Place | None = None,
    ) -> None:
        default = os.environ.get("BYTEFUSION_CACHE") or user_cache_path("bytefusion")
        self.root = expanded(cache_dir or default).absolute()
        self.kept_variants = KEPT_VARIANTS
        self._places = {kind: (self.root / kind, "--cache-dir") for kind in KINDS}
        if onnx_dir:
            self._places["onnx"] = expanded(onnx_dir).absolute(), "--onnx-dir"
        if engine_dir:
            self._places["engines"] = expanded(engine_dir).absolute(), "--engine-dir"

    def digest(self, path: Path) -> str:
        """A file's SHA-256, read again only once the file has been touched."""
        stat = path.stat()
        # Unlike the modification time, no copying tool can set the change time back.
        state = [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        note = self.root / "digests" / key_of({"file": state})
        with suppress(OSError, ValueError):
            digest, check = note.read_text().split()
            if check == key_of({"digest": digest}):
                return digest
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # Small files are quicker to hash than to note, and can change twice in one clock tick.
        if stat.st_size > 2**22:
            with suppress(OSError):  # a read-only cache only costs the hashing
                write_atomically(note, f"{digest} {key_of({'digest': digest})}".encode())
        return digest

    def obtain(
        self, kind: str, name: str, inputs: Json, make: Callable[[Path], Json | None]
    ) -> Artifact:
        """The intact artifact made from `inputs`; `make` fills a folder if there is none."""
        parent, option = self._places[kind]
        folder = self.folder(kind, name, inputs)
        if found := self._intact(kind, folder):
            return found
        with writing(parent, option), _locked(folder):
            if found := self._intact(kind, folder):
                return found
            if folder.exists():
                log.warning("%s is damaged; making it again.", folder)
            partial = folder.with_name(folder.name + ".partial")
            _remove(folder, partial)
            partial.mkdir()
            try:
                details = make(partial) or {}
                files = {file.name: self.digest(file) for file in _payload(partial)}
                body = {"inputs": inputs, "files": files, "details": details}
                manifest = {"format": MANIFEST_FORMAT, "check": key_of(body)} | body
                (partial / MANIFEST).write_text(json.dumps(manifest, indent=1))
                partial.rename(folder)
            finally:
                _remove(partial)
            _remove(self.progress_folder(partial))
        return Artifact(kind, folder, details)

    def folder(self, kind: str, name: str, inputs: Json) -> Path:
        return self._places[kind][0] / f"{name}-{key_of(inputs)}"

    def holds(self, kind: str, name: str, inputs: Json) -> bool:
        """Whether it was made. Its files are checked only once it is obtained."""
        return manifest_of(self.folder(kind, name, inputs)) is not None

    def find(self, kind: str, name: str, inputs: Json) -> Artifact | None:
        """The intact artifact made from `inputs`, if there is one."""
        return self._intact(kind, self.folder(kind, name, inputs))

    def details(self, kind: str, name: str) -> list[Json]:
        """Those of every finished artifact of this name."""
        return [details for _, details in self._finished(kind, name)]

    def trim(self, kind: str, name: str, original: str) -> None:
        """Keep the variants of `original` that were used last, and remove the rest.

        A variant's details have `original` and `variant`. A folder that the user chose keeps all.
        """
        if self._places[kind][0] != self.root / kind:
            return
        variants: dict[str, dict[Path, float]] = {}
        for folder, details in self._finished(kind, name):
            if details.get("original") == original:
                with suppress(FileNotFoundError):  # another run has just removed it
                    used = folder.stat().st_mtime
                    variants.setdefault(details["variant"], {})[folder] = used
        newest_first = sorted(variants.values(), key=lambda own: -max(own.values()))
        for folders in newest_first[self.kept_variants :]:
            for folder, used in folders.items():
                with suppress(OSError):  # a read-only cache, or on Windows one that is in use
                    if used < time.time() - _IN_USE_SECONDS and self.discard(folder):
                        log.info("Removed %s, which was made for earlier LoRAs", folder)

    @contextmanager
    def temporary(self, kind: str) -> Iterator[Path]:
        """An empty folder. If its run is killed, `prune` takes it for a leftover."""
        parent, option = self._places[kind]
        folder = parent / f"temporary-{uuid.uuid4().hex[:16]}.partial"
        with writing(parent, option), ExitStack() as steps:
            steps.callback(Path(_lock(folder).lock_file).unlink, missing_ok=True)
            steps.enter_context(_locked(folder))
            folder.mkdir()
            steps.callback(_remove, folder)
            yield folder

    @staticmethod
    def progress_folder(partial: Path) -> Path:
        """Where the maker of `partial` may keep work that should outlive an interruption."""
        return partial.with_suffix(".progress")

    def discard(self, folder: Path) -> bool:
        """Remove a folder of the cache, unless another run is making it."""
        try:
            with _lock(folder).acquire(blocking=False):
                _remove(folder)
        except Timeout:
            return False
        return True

    def entries(self) -> Iterator[Entry]:
        for kind in KINDS:
            for folder in sorted((self.root / kind).glob("*")):
                if folder.is_dir() and (named := _FOLDER_NAME.fullmatch(folder.name)):
                    with suppress(FileNotFoundError):  # another run has just renamed it
                        size = sum(file.stat().st_size for file in folder.rglob("*"))
                        finished = not named[1] and (folder / MANIFEST).exists()
                        yield Entry(kind, folder, size, folder.stat().st_mtime, finished)

    def prune(self, days: float, statistics: bool = False) -> list[Entry]:
        """Remove leftovers, and what has not been used for `days`. Returns what went."""
        cutoff = time.time() - days * 86400
        try:
            return [
                entry
                for entry in self.entries()
                if (statistics or entry.kind != "statistics")
                and (not entry.finished or entry.last_used <= cutoff)
                and self.discard(entry.folder)
            ]
        except OSError as error:
            raise BytefusionError(
                f"Cannot prune the cache in {self.root}: {error.strerror or error}. Pruning needs "
                "write access, so run it as the cache's owner, on a mount that is not read-only."
            ) from error

    def _finished(self, kind: str, name: str) -> list[tuple[Path, Json]]:
        folders = sorted(self._places[kind][0].glob(f"{name}-{'[0-9a-f]' * 16}"))
        return [(folder, body["details"]) for folder in folders if (body := manifest_of(folder))]

    def _intact(self, kind: str, folder: Path) -> Artifact | None:
        if (body := manifest_of(folder)) is None:
            return None
        try:
            if any(self.digest(folder / name) != known for name, known in body["files"].items()):
                return None
        except OSError:
            return None
        with suppress(OSError):  # a read-only cache is fine
            os.utime(folder)
        return Artifact(kind, folder, body["details"])


def manifest_of(folder: Path) -> Json | None:
    """None if it is absent, damaged or of another format."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        body = {part: manifest[part] for part in ("inputs", "files", "details")}
        if (manifest["format"], manifest["check"]) == (MANIFEST_FORMAT, key_of(body)):
            return body
    return None


def _payload(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.name != MANIFEST)


def _remove(*folders: Path) -> None:
    for folder in folders:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def _lock(folder: Path) -> FileLock:
    name = folder.name.removesuffix(".partial").removesuffix(".progress")
    return FileLock(folder.with_name(f".{name}.lock"))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = _lock(folder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another run that is making %s", folder.name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
