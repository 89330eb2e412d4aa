"""Lets the machines of a Ray cluster share what one of them has calibrated or built.

An artifact's key covers the kind of device, so each kind makes its own once. The first machine to
need an artifact is its home, and the others copy it from there. They need no common disk.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from filelock import FileLock
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from bytefusion.errors import BytefusionError, writing
from bytefusion.settings import BuildSettings
from bytefusion.store import Artifact, Json, Store, manifest_of

log = logging.getLogger(__name__)

_SHARED = ("statistics", "references", "engines")  # not ONNX files, which only builders need
_PIECE_BYTES = 64 * 2**20


class Home(NamedTuple):
    node: str
    folder: Path


class Depot:
    """An actor that knows each artifact's home."""

    def __init__(self) -> None:
        self._homes: dict[str, Home] = {}

    def home(self, own: Home, lost: Home | None) -> Home:
        """The caller's own, if there is none yet or it is the one that has turned out `lost`."""
        if self._homes.get(own.folder.name) in (None, lost):
            self._homes[own.folder.name] = own
        return self._homes[own.folder.name]


class SharedStore(Store):
    def __init__(self, settings: BuildSettings, depot: Any) -> None:
        super().__init__(settings.cache_dir, settings.onnx_dir, settings.engine_dir)
        self._depot, self._node = depot, ray.get_runtime_context().get_node_id()

    def obtain(
        self, kind: str, name: str, inputs: Json, make: Callable[[Path], Json | None]
    ) -> Artifact:
        if kind not in _SHARED:
            return super().obtain(kind, name, inputs, make)
        own, lost = Home(self._node, self.folder(kind, name, inputs)), None
        while True:
            with writing(own.folder.parent, "--cache-dir"), _claim(own.folder):
                if (home := ray.get(self._depot.home.remote(own, lost))) == own:
                    return super().obtain(kind, name, inputs, make)
            try:
                if made := _at(home, _finished, home.folder):
                    return self._copy(kind, name, inputs, home, made)
            except ray.exceptions.RayError:
                log.warning("The machine that had %s is gone.", home.folder.name)
            lost = home

    def _copy(self, kind: str, name: str, inputs: Json, home: Home, made: Json) -> Artifact:
        def download(folder: Path) -> Json:
            log.info("Copying %s from the machine that made it", home.folder.name)
            for file, digest in made["files"].items():
                with (folder / file).open("wb") as copy:
                    while piece := _at(home, _piece, home.folder / file, copy.tell()):
                        copy.write(piece)
                if self.digest(folder / file) != digest:
                    raise BytefusionError(f"{home.folder / file} changed while it was copied.")
            return dict(made["details"])

        # Two calibrations or builds can differ slightly, and every worker must use the same one.
        same = {part: made[part] for part in ("files", "details")}
        ours = manifest_of(self.folder(kind, name, inputs))
        if ours and any(ours[part] != value for part, value in same.items()):
            inputs = {**inputs, "copy": same}
        return super().obtain(kind, name, inputs, download)


def _claim(folder: Path) -> FileLock:
    """Held from before a machine becomes the home until it has made the artifact, or died."""
    return FileLock(folder.with_name(f".{folder.name}.claim"))


def _at(home: Home, function: Callable[..., Any], *arguments: Any) -> Any:
    there = NodeAffinitySchedulingStrategy(home.node, soft=False)
    return ray.get(ray.remote(num_cpus=0, scheduling_strategy=there)(function).remote(*arguments))


def _finished(folder: Path) -> Json | None:
    with _claim(folder):
        return manifest_of(folder)


def _piece(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_PIECE_BYTES)
