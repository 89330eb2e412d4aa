"""A strict stand-in for TensorRT's run side, and for the GPU under it.

Each call is checked against the signature in the real bindings, and against the rules in NVIDIA's
headers. The arithmetic is ONNX Runtime's, on the memory at the addresses that were bound.
"""

import json
import re
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import wraps
from pathlib import Path

import onnx
import tensorrt_rtx as real
import torch

from bytefusion.engines.devices import CPU
from bytefusion.engines.onnxruntime import open_session
from bytefusion.engines.tensorrt.build import plan_file

STREAM = 0x5EED


def _accepts(annotation, value):
    kind = re.split("[.:]", annotation.split(" = ")[0])[-1]
    builtins = {"str": str, "tuple": tuple, "list": list, "SupportsInt": int}
    if kind == "Buffer":
        return memoryview(value).release() is None
    if hasattr(value, "_binding"):
        return value._binding.__name__ == kind
    return isinstance(value, builtins.get(kind) or getattr(real, kind))


def like(binding):
    """Every public member must exist on `binding`, and every call must fit one of its overloads."""

    def checked(name, method):
        signatures = re.findall(rf"{name}\(self: [\w.]+(.*)\) ->", getattr(binding, name).__doc__)
        overloads = [re.findall(r", \w+: ([^,]+)", signature) for signature in signatures]

        @wraps(method)
        def call(self, *args):
            fits = (len(o) == len(args) and all(map(_accepts, o, args)) for o in overloads)
            assert any(fits), f"{binding.__name__}.{name}{args} fits none of {overloads}"
            return method(self, *args)

        return call

    def decorate(double):
        for name, member in list(vars(double).items()):
            if not name.startswith("_"):
                assert hasattr(binding, name), name
                if callable(member):
                    setattr(double, name, checked(name, member))

        def set_known(self, name, value):
            assert name.startswith("_") or getattr(binding, name).fset, name
            object.__setattr__(self, name, value)

        double._binding, double.__setattr__ = binding, set_known
        return double

    return decorate


class Gpu:
    def __init__(self):
        self.memory = weakref.WeakValueDictionary()  # by address, until it is freed
        self.on_stream, self.recording = False, None
        self.failing, self.capturable = set(), True
        self.enqueues, self.replays, self.scratch_used = 0, 0, set()
        self.alive, self.faults = Counter(), []  # a destructor cannot raise
        self.busy, self.compilations, self.peak_engines, self.scratch_sizes = False, 0, 0, []
        self.loads, self.refits = [], []  # the ONNX file of each

    def empty(self, shape, dtype):
        size = torch.Size(shape).numel() * dtype.itemsize
        block = torch.full((size + 256,), 255, dtype=torch.uint8)
        start = -block.data_ptr() % 256
        tensor = block[start : start + size].view(dtype).view(shape)
        self.memory[tensor.data_ptr()] = tensor
        return tensor

    @contextmanager
    def stream(self):
        self.on_stream = True
        try:
            yield STREAM
        finally:
            self.on_stream = False

    @contextmanager
    def idle(self):
        self.busy = False
        yield

    def track(self, thing, kind, *needs):
        """`needs` must outlive `thing`, and none may be destroyed while the GPU is at work."""
        needs = [weakref.ref(need) for need in needs]

        def destroyed():
            self.alive[kind] -= 1
            if self.busy:
                self.faults.append(f"a {kind} was destroyed during a call")
            if any(need() is None for need in needs):
                self.faults.append(f"a {kind} outlived what it points to")

        self.alive[kind] += 1
        self.peak_engines = max(self.peak_engines, self.alive["engine"])
        weakref.finalize(thing, destroyed)

    def capture(self, enqueue):
        self.recording = recorded = []
        enqueued, self.recording = enqueue(), None

        def replay():
            self.replays += 1
            for launch in recorded:
                launch()

        return replay if enqueued else None


def write_plan(trt, job, folder, **options):
    inputs, outputs = (
        {name: job.bounds(name) for name in names}
        for names in (job.component.inputs, job.component.outputs)
    )
    axes = {**job.component.inputs, **job.component.outputs}
    plan = {"onnx": str(job.onnx()), "inputs": inputs, "outputs": outputs, "axes": axes}
    plan["refittable"] = job.refittable
    plan_file(job, folder).write_text(json.dumps(plan))


def structure(path):
    """All of an ONNX file that a refit cannot change."""
    graph = onnx.load(path, load_external_data=False).graph
    tensors = [
        (x.name, x.dims, x.data_type, x.raw_data if x.data_type == x.INT64 else None)
        for x in graph.initializer
    ]
    return list(graph.node), tensors


def _scratch_for(shapes):
    return 64 * max(torch.Size(shape).numel() for shape in shapes)


def module(gpu, rtx):
    """What importing TensorRT-RTX, or else TensorRT, would give on a machine with `gpu`."""

    @like(real.IRuntimeCache)
    class Cache:
        def __init__(self):
            self._compiled = set()

        def deserialize(self, blob):
            assert gpu.on_stream, "a CUDA context must be current"
            if accepted := bytes(blob).startswith(b"kernels\n"):
                self._compiled = set(bytes(blob).decode().splitlines()[1:])
            return accepted

        def serialize(self):
            assert gpu.on_stream, "a CUDA context must be current"
            return memoryview("\n".join(["kernels", *self._compiled]).encode())

    @like(real.IRuntimeConfig)
    class Config:
        cuda_graph_strategy = real.CudaGraphStrategy.DISABLED
        dynamic_shapes_kernel_specialization_strategy = (
            real.DynamicShapesKernelSpecializationStrategy.LAZY
        )

        def set_execution_context_allocation_strategy(self, strategy):
            self._strategy = strategy

        def create_runtime_cache(self):
            return Cache()

        def set_runtime_cache(self, cache):
            self._cache = weakref.ref(cache)
            return "set_runtime_cache" not in gpu.failing

    @like(real.IExecutionContext)
    class Context:
        profiler, nvtx_verbosity = None, real.ProfilingVerbosity.DETAILED

        def __init__(self, engine, config):
            self._engine, self._plan = engine, engine._plan
            self._config = weakref.ref(config) if rtx else None
            self._shapes, self._addresses, self._scratch, self._warm = {}, {}, None, False
            self._needed = engine.device_memory_size_v2
            gpu.track(self, "context", *([config, config._cache()] if rtx else []))

        def set_input_shape(self, name, shape):
            self._shapes[name], self._warm = shape, False
            low, high = self._plan["inputs"][name]
            inside = all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))
            return inside and "set_input_shape" not in gpu.failing

        def get_tensor_shape(self, name):
            assert self._shapes.keys() == self._plan["inputs"].keys(), "an input has no shape"
            axes, sizes = self._plan["axes"], {}
            for given, shape in self._shapes.items():
                sizes |= zip(axes[given], shape, strict=True)
            sizes |= {f"image_{side}": 8 * sizes.get(side, 0) for side in ("height", "width")}
            return real.Dims([sizes.get(axis, axis) for axis in axes[name]])

        def set_tensor_address(self, name, address):
            assert address % 256 == 0
            self._addresses[name], self._warm = address, False
            return "set_tensor_address" not in gpu.failing

        def update_device_memory_size_for_shapes(self):
            if "update_device_memory_size_for_shapes" in gpu.failing:
                return 0
            self._needed = _scratch_for(map(self.get_tensor_shape, self._plan["outputs"]))
            return self._needed

        def set_device_memory(self, address, size):
            assert address % 256 == 0
            assert gpu.memory[address].numel() >= size >= self._needed
            self._scratch, self._warm = address, False
            gpu.scratch_sizes.append(size)

        def execute_async_v3(self, stream):
            assert stream == STREAM and gpu.on_stream
            assert self.nvtx_verbosity == real.ProfilingVerbosity.NONE, "details slow the launch"
            assert self._addresses.keys() == {*self._plan["inputs"], *self._plan["outputs"]}
            if not (rtx and self._warm):  # a captured graph keeps the weights that it saw
                self._session = self._engine._session
            addresses, scratch, session = dict(self._addresses), self._scratch, self._session
            inputs, outputs = list(self._plan["inputs"]), list(self._plan["outputs"])

            def launch():
                assert scratch in gpu.memory, "the scratch buffer is unset or freed"
                gpu.scratch_used.add(scratch)
                gpu.busy = True
                feeds = {name: gpu.memory[addresses[name]].numpy() for name in inputs}
                for name, value in zip(outputs, session.run(outputs, feeds), strict=True):
                    gpu.memory[addresses[name]].copy_(torch.from_numpy(value))

            if gpu.recording is not None:
                assert not rtx, "that needs an engine built with REQUIRE_USER_ALLOCATION"
                assert self.profiler is None, "a profiled call waits for its end"
                assert self._warm, "enqueue once after every change, before capturing"
                gpu.recording.append(launch)
                return gpu.capturable
            if self._replays_its_own_graph():
                gpu.replays += 1
            else:
                gpu.enqueues += 1
            launch()
            for name in outputs * (self.profiler is not None):
                self.profiler.report_layer_time(name, 1.0 if self._warm else 100.0)
            self._warm = True
            return "execute_async_v3" not in gpu.failing

        def _replays_its_own_graph(self):
            if not rtx:
                return False
            config = self._config()
            strategy = config.dynamic_shapes_kernel_specialization_strategy
            assert strategy.name == "EAGER", "other kernels would take over between two calls"
            if (kernels := f"{self._plan['onnx']} {self._shapes}") not in config._cache()._compiled:
                config._cache()._compiled.add(kernels)
                gpu.compilations += 1
            captured = config.cuda_graph_strategy.name == "WHOLE_GRAPH_CAPTURE"
            assert not (captured and self.profiler), "a graph's kernels are not timed one by one"
            return captured and self._warm

    @like(real.EngineInspector)
    class Inspector:
        execution_context = None

        def get_engine_information(self, form):
            assert form == real.LayerInformationFormat.JSON and gpu.on_stream
            failing = "get_engine_information" in gpu.failing
            return None if failing else json.dumps(self.execution_context._shapes)

    @like(real.ICudaEngine)
    class Engine:
        def __init__(self, plan):
            self._plan, self._session = plan, open_session(plan["onnx"], CPU, {})
            graph = onnx.load(Path(plan["onnx"]), load_external_data=False).graph
            self._types = {
                x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)
            }
            gpu.track(self, "engine")
            gpu.loads.append(Path(plan["onnx"]))

        @property
        def device_memory_size_v2(self):
            return _scratch_for(high for _, high in self._plan["outputs"].values())

        def get_tensor_dtype(self, name):
            if "matching the type" in gpu.failing:
                return real.DataType.BF16
            kind = onnx.TensorProto.DataType.Name(self._types[name])
            return getattr(real.DataType, {"FLOAT16": "HALF"}.get(kind, kind))

        def create_runtime_config(self):
            assert rtx, "TensorRT 10.8 has none"
            return Config()

        def create_execution_context(self, config):
            strategy = config._strategy if rtx else config
            assert strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
            return None if "create_execution_context" in gpu.failing else Context(self, config)

        def create_engine_inspector(self):
            return Inspector()

    @like(real.Refitter)
    class Refitter:
        def __init__(self, engine, logger):
            assert engine._plan["refittable"] and isinstance(logger, real.ILogger)
            self._engine, self._logger, self._parser = engine, logger, lambda: None

        def refit_cuda_engine(self):
            assert gpu.on_stream and not gpu.busy, "the engine must have no work left to do"
            assert self._parser(), "the weights are unset, or were freed with their parser"
            gpu.refits.append(path := self._parser()._path)
            self._engine._session = open_session(path, CPU, {})  # a failure may change some too
            if failing := "refit_cuda_engine" in gpu.failing:
                self._logger.log(real.ILogger.Severity.ERROR, "Scales were equal at the build")
            return not failing

    @like(real.OnnxParserRefitter)
    class OnnxParserRefitter:
        num_errors = 0

        def __init__(self, refitter, logger):
            assert isinstance(logger, real.ILogger)
            self._refitter, refitter._parser = refitter, weakref.ref(self)

        def refit_from_file(self, model):
            self._path = Path(model)
            same = structure(model) == structure(self._refitter._engine._plan["onnx"])
            return same and "refit_from_file" not in gpu.failing

    @like(real.Runtime)
    class Runtime:
        def __init__(self, logger):
            assert isinstance(logger, real.ILogger)
            self._logger = logger

        def deserialize_cuda_engine(self, plan):
            assert gpu.on_stream, "the engine's device must be the current one"
            if "deserialize_cuda_engine" in gpu.failing:
                self._logger.log(real.ILogger.Severity.ERROR, "Version tag does not match")
                return None
            return Engine(json.loads(bytes(plan)))

    names = ["ILogger", "IProfiler", "LayerInformationFormat", "ProfilingVerbosity", "__version__"]
    names += ["ExecutionContextAllocationStrategy"]
    if rtx:
        names += ["IRuntimeCache", "CudaGraphStrategy", "DynamicShapesKernelSpecializationStrategy"]
    doubles = {kind.__name__: kind for kind in (Runtime, Refitter, OnnxParserRefitter)}
    return type("tensorrt", (), doubles | {n: getattr(real, n) for n in names})
