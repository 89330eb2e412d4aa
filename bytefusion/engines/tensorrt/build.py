"""Compiles an ONNX file to a TensorRT engine. The file alone decides each layer's precision."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bytefusion.engines.job import Job
from bytefusion.engines.kernels import checked, save_listing, try_listing
from bytefusion.engines.protocol import Kernels, Listing
from bytefusion.engines.tensorrt.listing import from_inspector, from_log
from bytefusion.engines.tensorrt.log import log_of
from bytefusion.progress import progress_bar
from bytefusion.store import write_atomically

KERNELS_FILE = "kernels.txt"


def plan_file(job: Job, folder: Path) -> Path:
    return folder / f"{job.stem}.plan"


def build_engine(
    trt: Any,
    job: Job,
    folder: Path,
    capability: int | None = None,
    timing_cache: Path | None = None,
    inspected: Callable[[], str] | None = None,
) -> Kernels | None:
    """`capability` is for TensorRT-RTX. The last two are for TensorRT, which times its kernels,
    and whose log lists only some of them: `inspected` gives the finished engine's own list.
    """
    onnx, log = job.onnx(), log_of(trt)
    log.clear()
    builder = trt.Builder(log.logger)
    # The flag's number differs between versions 10 and 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    log.check(network, "create_network")
    parser = trt.OnnxParser(network, log.logger)
    if not parser.parse_from_file(str(onnx)):
        log.parser_failed(parser, f"parsing {onnx}")

    config = builder.create_builder_config()
    log.check(config, "create_builder_config")
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if job.optimization_level is not None:
        config.builder_optimization_level = job.optimization_level
    if job.refittable:
        config.set_flag(trt.BuilderFlag.REFIT)
    profile = builder.create_optimization_profile()
    for name in job.component.inputs:
        low, high = job.bounds(name)
        profile.set_shape(name, low, job.component.shape(name, job.shapes), high)
    log.check(config.add_optimization_profile(profile) >= 0, "add_optimization_profile")
    if capability is not None:
        config.num_compute_capabilities = 1
        target = getattr(trt.ComputeCapability, f"SM{capability}")
        log.check(config.set_compute_capability(target, 0), "set_compute_capability")
    if timing_cache is not None:
        for known in (timing_cache.read_bytes() if timing_cache.exists() else b"", b""):
            timings = config.create_timing_cache(known)  # None if the file is damaged
            if accepted := timings is not None and config.set_timing_cache(timings, False):
                break
        log.check(accepted, "set_timing_cache")

    with progress_bar(f"Building {job.component.label}", 1) as bar, _deferred_interrupt() as stop:
        monitor = _progress_monitor(trt, bar, stop)
        config.progress_monitor = monitor
        plan = builder.build_serialized_network(network, config)
    log.check(plan, "build_serialized_network")
    plan_file(job, folder).write_bytes(memoryview(plan))
    if timing_cache is not None:
        with suppress(OSError):  # a read-only cache only makes later builds slower
            write_atomically(timing_cache, bytes(timings.serialize()))
    del plan  # a copy of the weights, and loading the engine makes another
    if log.kernels:
        with (folder / KERNELS_FILE).open("a") as file:
            file.writelines(f"{kernel}\n" for kernel in log.kernels)
    memory = log.memory.get("Weights", 0), log.memory.get("Activation", 0)  # loading clears them

    def list_kernels() -> Listing:
        kernels = from_inspector(inspected()) if inspected else from_log(log.kernels)
        if not kernels:
            raise ValueError("TensorRT reported no kernels")
        return Listing(kernels, *memory)

    listing = try_listing(job, list_kernels)
    if listing is None:
        return None
    save_listing(job, folder, listing)
    return checked(job, listing)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Hold Ctrl-C back until the end, as TensorRT swallows what is raised in its callbacks."""
    stop, main = threading.Event(), threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, lambda *_: stop.set()) if main else None
    try:
        yield stop
    finally:
        if main:
            signal.signal(signal.SIGINT, previous)
    if stop.is_set():
        raise KeyboardInterrupt


def _progress_monitor(trt: Any, bar: Any, stop: threading.Event) -> Any:
    """Shows the builder's outermost phase, and cancels the build once `stop` is set."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        outermost = ""

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if not parent_phase:
                self.outermost, bar.n, bar.total = phase_name, 0, num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            bar.update(step + 1 - bar.n if phase_name == self.outermost else 0)
            return not stop.is_set()

        def phase_finish(self, phase_name: str) -> None:
            if phase_name == self.outermost:
                bar.update(bar.total - bar.n)

    return Monitor()
