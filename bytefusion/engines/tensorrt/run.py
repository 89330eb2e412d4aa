"""Runs TensorRT engines on tensors that stay on the GPU."""

from __future__ import annotations

import logging
import mmap
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bytefusion.engines.job import Job
from bytefusion.engines.tensorrt.cuda import Gpu
from bytefusion.engines.tensorrt.log import log_of
from bytefusion.errors import BytefusionError
from bytefusion.models.components import Tensors
from bytefusion.store import write_atomically

log = logging.getLogger(__name__)

_TYPE_NAMES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "FP8",
    torch.int8: "INT8",
    torch.int32: "INT32",
}


class Session:
    """What a pipeline's engines share. They run one at a time, so one scratch buffer serves all."""

    def __init__(self, trt: Any, gpu: Gpu) -> None:
        self.trt, self.gpu, self.log = trt, gpu, log_of(trt)
        self.compiles_on_load = hasattr(trt, "IRuntimeCache")  # as TensorRT-RTX does
        with gpu.stream():
            self.runtime = trt.Runtime(self.log.logger)
        self.needs: weakref.WeakKeyDictionary[Runner, int] = weakref.WeakKeyDictionary()
        self._scratch: Tensor | None = None

    def scratch(self) -> Tensor:
        """As large as the neediest engine that is loaded."""
        needed = max(256, *self.needs.values())
        if self._scratch is None or self._scratch.numel() < needed:
            self._scratch = None  # free the old one first
            self._scratch = self.gpu.empty((needed,), torch.uint8)
        return self._scratch

    def release(self, owned: dict[str, Any]) -> None:
        """Destroy an engine's objects, the newest first, as each may point to those before it."""
        with self.gpu.idle():
            while owned:
                owned.popitem()
        self._scratch = None


class Runner:
    """One engine at one shape. Its buffers never move, so a CUDA graph can replay it."""

    def __init__(self, session: Session, job: Job, path: Path) -> None:
        self._session, self._job, self._check = session, job, session.log.check
        component = job.component
        self._kernel_cache = job.scratch / f"tensorrt-rtx-kernels-{component.name}-{job.stem}"
        self._buffers = {
            name: session.gpu.empty(component.shape(name, job.shapes), component.dtype(name))
            for name in (*component.inputs, *component.outputs)
        }
        self._copied: Tensors = {}
        self._bound_scratch = (0, 0)
        self._replay: Callable[[], None] | None = None
        self._times: list[tuple[str, float]] = []
        self._owned: dict[str, Any] = {}  # the only references to TensorRT's objects
        weakref.finalize(self, session.release, self._owned)
        session.log.clear()
        with session.gpu.stream(), path.open("rb") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as plan:
                engine = session.runtime.deserialize_cuda_engine(plan)
            self._own("engine", engine, "deserialize_cuda_engine")
            for name, buffer in self._buffers.items():
                same = engine.get_tensor_dtype(name).name == _TYPE_NAMES[buffer.dtype]
                self._check(same, f"matching the type of {name}")
        if job.refittable and component.part.loras:
            self.refit(job)
        else:
            with session.gpu.stream():
                self._add_context("drawing")

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        self._fill(inputs)
        place = self._scratch_place()
        with self._session.gpu.stream() as stream:
            if place != self._bound_scratch:
                self._bind(place, stream)
            elif self._replay:
                self._replay()
            else:
                self._enqueue("drawing", stream)
        return {name: self._buffers[name].clone() for name in self._job.component.outputs}

    def refit(self, job: Job) -> None:
        """Every weight is sent, so nothing stays of earlier LoRAs or of a refit that failed.

        The context is made anew too, as a CUDA graph may hold values that came from the old ones.
        """
        session, onnx = self._session, job.onnx()
        with session.gpu.idle():
            self._replay, self._bound_scratch = None, (0, 0)
            while len(self._owned) > 1:  # all but the engine
                self._owned.popitem()
        session.log.clear()
        with session.gpu.stream():
            try:
                _send_weights(session, self._owned["engine"], onnx)
            except RuntimeError as error:
                raise BytefusionError(
                    f"TensorRT could not refit {job.component.label}: {error}\n"
                    "Leave out --refit to build an engine with these LoRAs in."
                ) from error
            self._add_context("drawing")

    def inspected(self) -> str:
        """The inspector's JSON for this engine at these shapes."""
        with self._session.gpu.stream():
            inspector = self._owned["engine"].create_engine_inspector()
            self._check(inspector, "create_engine_inspector")
            inspector.execution_context = self._owned["drawing"]
            text = inspector.get_engine_information(self._session.trt.LayerInformationFormat.JSON)
        self._check(text or None, "get_engine_information")
        return str(text)

    def layer_times(self, inputs: Mapping[str, Tensor]) -> list[tuple[str, float]]:
        """One call's kernels in order, each with its milliseconds."""
        self._fill(inputs)
        # A profiler cannot be detached, and makes calls synchronous, so it has its own context.
        if "profiling" not in self._owned:
            with self._session.gpu.stream():
                self._add_context("profiling").profiler = _profiler(self._session.trt, self._times)
        place = self._scratch_place()
        with self._session.gpu.stream() as stream:
            self._owned["profiling"].set_device_memory(*place)
            for _ in range(2):  # the first may also set the context up
                self._times.clear()
                self._enqueue("profiling", stream)
        self._check(self._times or None, "report_layer_time")
        return list(self._times)

    def _own(self, name: str, made: Any, call: str) -> Any:
        self._check(made, call)
        self._owned[name] = made
        return made

    def _add_context(self, role: str) -> Any:
        session, engine = self._session, self._owned["engine"]
        strategy = session.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config = self._runtime_config(role, strategy) if session.compiles_on_load else strategy
        context = self._own(
            role, engine.create_execution_context(config), "create_execution_context"
        )
        # Engines are built with details for the inspector, which would slow every launch.
        context.nvtx_verbosity = session.trt.ProfilingVerbosity.NONE
        for name in self._job.component.inputs:
            shape = tuple(self._buffers[name].shape)
            self._check(context.set_input_shape(name, shape), f"set_input_shape({name})")
        for name, buffer in self._buffers.items():
            fits = tuple(context.get_tensor_shape(name)) == tuple(buffer.shape)
            self._check(fits, f"matching the shape of {name}")
            bound = context.set_tensor_address(name, buffer.data_ptr())
            self._check(bound, f"set_tensor_address({name})")
        # The engine's own figure is for its largest shape. This one is 0 if it is not known.
        needed = self._job.span and context.update_device_memory_size_for_shapes()
        session.needs[self] = needed or engine.device_memory_size_v2
        return context

    def _runtime_config(self, role: str, strategy: Any) -> Any:
        """The bindings keep neither it nor its cache alive for the context that uses them."""
        trt, made = self._session.trt, self._owned["engine"].create_runtime_config()
        config = self._own(f"{role} config", made, "create_runtime_config")
        config.set_execution_context_allocation_strategy(strategy)
        # By default slow kernels stand in until the real ones are compiled, in mid-image.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
        if role == "drawing":  # only the library can capture engines that allocate as they run
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        cache = self._own(f"{role} kernels", config.create_runtime_cache(), "create_runtime_cache")
        with suppress(OSError):  # absent; one that is damaged or another GPU's is refused
            cache.deserialize(self._kernel_cache.read_bytes())
        self._session.log.clear()
        self._check(config.set_runtime_cache(cache), "set_runtime_cache")
        return config

    def _fill(self, inputs: Mapping[str, Tensor]) -> None:
        for name in self._job.component.inputs:
            if (value := inputs[name]) is not self._copied.get(name):
                if value.shape != (buffer := self._buffers[name]).shape:  # copy_ would broadcast
                    raise ValueError(f"{name} is {list(value.shape)}, not {list(buffer.shape)}")
                buffer.copy_(value)
                self._copied[name] = value

    def _scratch_place(self) -> tuple[int, int]:
        scratch = self._session.scratch()
        return scratch.data_ptr(), scratch.numel()

    def _bind(self, scratch: tuple[int, int], stream: int) -> None:
        """Run once, as TensorRT requires before a capture, and capture the call for next time."""
        session, context = self._session, self._owned["drawing"]
        self._replay, self._bound_scratch = None, (0, 0)
        context.set_device_memory(*scratch)
        self._enqueue("drawing", stream)
        if session.compiles_on_load:
            if (compiled := self._owned["drawing kernels"].serialize()) is not None:
                with suppress(OSError):  # a read-only cache only costs the compiling
                    write_atomically(self._kernel_cache, bytes(compiled))
        else:
            self._replay = session.gpu.capture(lambda: context.execute_async_v3(stream))
            if self._replay is None:
                label = self._job.component.label
                log.warning("%s cannot be a CUDA graph, so each call costs more.", label)
        session.log.clear()  # what went wrong here is not the reason for a later failure
        self._bound_scratch = scratch

    def _enqueue(self, role: str, stream: int) -> None:
        self._check(self._owned[role].execute_async_v3(stream), "execute_async_v3")


def _send_weights(session: Session, engine: Any, onnx: Path) -> None:
    """By way of the parser, which alone knows what it named the weights at the build."""
    refitter = session.trt.Refitter(engine, session.log.logger)
    parser = session.trt.OnnxParserRefitter(refitter, session.log.logger)  # it owns their memory
    if not parser.refit_from_file(str(onnx)):
        session.log.parser_failed(parser, "refit_from_file")
    session.log.check(refitter.refit_cuda_engine(), "refit_cuda_engine")


def _profiler(trt: Any, times: list[tuple[str, float]]) -> Any:
    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            times.append((layer_name, ms))

    return Profiler()
