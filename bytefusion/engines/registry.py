"""Finds the back ends, and chooses one."""

from __future__ import annotations

import logging
import tomllib
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from bytefusion.engines.devices import describe_driver_problem, parse_device
from bytefusion.engines.protocol import Backend, Optimizing, Refitting, Unavailable
from bytefusion.errors import BytefusionError
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings

log = logging.getLogger(__name__)

GROUP = "bytefusion.backends"


def registered() -> dict[str, EntryPoint]:
    points = list(entry_points(group=GROUP))
    if not points:  # a checkout that was never installed
        project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
        declared = project["project"]["entry-points"][GROUP]
        points = [EntryPoint(name, value, GROUP) for name, value in declared.items()]
    return {point.name: point for point in points}


def choose(settings: BuildSettings, building: bool, running: bool) -> tuple[str, Backend]:
    """The back end that was named, or the fastest that can do the job. Never a substitute."""
    name, backend = _find_backend(settings, building, running)
    falls_back_to_cpu = backend.device.type == "cpu" and running and wants_gpu(settings)
    if falls_back_to_cpu and (problem := describe_driver_problem()):
        log.warning("Running on the CPU: %s, or set --device cpu.", problem)
    return name, backend


def _find_backend(settings: BuildSettings, building: bool, running: bool) -> tuple[str, Backend]:
    device = None if settings.device is None else parse_device(settings.device)
    points = registered()

    def usable(name: str, check: bool) -> Backend:
        backend: Backend = points[name].load()(device, settings.target)
        if settings.refit and not isinstance(backend, Refitting):
            raise Unavailable("it cannot refit. Leave out --refit, and LoRAs get their own engines")
        if settings.optimization_level is not None and not isinstance(backend, Optimizing):
            raise Unavailable(
                "it has no builder optimization level. Leave out --optimization-level"
            )
        if check:
            backend.require(running)
        for asked in (settings.asked, settings.floats_asked, settings.vae_asked):
            if asked is not None and asked not in backend.precisions:
                offered = ", ".join(p.name for p in Precision if p in backend.precisions)
                place = settings.target or backend.device
                raise Unavailable(f"it does not run {asked.name} on {place}. Choose from {offered}")
        return backend

    if (name := settings.backend.lower()) != "auto":
        if name not in points:
            raise BytefusionError(f"Unknown back end {name!r}. Choose auto, {', '.join(points)}.")
        try:
            return name, usable(name, check=building)
        except Unavailable as error:
            raise BytefusionError(f"Cannot use the {name} back end: {error}.") from error
    candidates, reasons = {}, []
    for name in points:
        try:
            candidates[name] = usable(name, check=True)
        except Unavailable as error:
            reasons.append(f"\n  {name}: {error}")
    if not candidates:
        raise BytefusionError("No back end can do this here." + "".join(reasons))
    return max(candidates.items(), key=lambda candidate: candidate[1].rank())


def wants_gpu(settings: BuildSettings) -> bool:
    """Whether it would run on a GPU, on a machine that has one."""
    if settings.device is not None:
        return parse_device(settings.device).type == "cuda"
    if point := registered().get(settings.backend.lower()):
        try:
            point.load()(parse_device("cuda"), settings.target)
        except Unavailable:
            return False
    return True


def native_float(backend: Backend) -> Precision:
    """The 16-bit float that the hardware runs natively, else FP32."""
    native = backend.native()
    return next((p for p in (Precision.FP16, Precision.BF16) if p in native), Precision.FP32)


def survey() -> dict[str, str]:
    """What each back end can run on this machine, or why it cannot, in words."""
    found = {}
    for name, point in registered().items():
        try:
            backend: Backend = point.load()(None, None)
            backend.require(running=True)
        except Unavailable as error:
            found[name] = f"cannot run: {error}"
            continue
        found[name] = f"runs on {backend.device}: " + ", ".join(
            precision_label(backend, p) for p in Precision if p in backend.precisions
        )
    return found


def precision_label(backend: Backend, precision: Precision) -> str:
    return precision.name + ("" if precision in backend.native() else " (emulated)")
