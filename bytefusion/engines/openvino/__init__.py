"""The OpenVINO back end: any CPU, with real INT8 kernels."""

from __future__ import annotations

import io
import mmap
import sys
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from bytefusion.engines import devices
from bytefusion.engines.job import Job
from bytefusion.engines.kernels import checked, load_listing, save_listing, try_listing
from bytefusion.engines.openvino.listing import listing_of, unlisted
from bytefusion.engines.protocol import Call, Kernels, Listing, Unavailable, Work, library
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import Engine, Tensors
from bytefusion.precision import Precision
from bytefusion.store import Json


@cache
def import_openvino() -> Any:
    # Importing OpenVINO sends usage statistics, unless it cannot import their sender.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    return library("openvino", "openvino")


@cache
def _core() -> Any:
    return import_openvino().Core()


def _keep_weights_narrow(model: Any) -> None:
    """Mark the casts of 16-bit weights, which OpenVINO would fold into an FP32 copy of them."""
    for node in model.get_ops():
        if node.get_type_name() == "Convert":
            source = node.input_value(0).get_node()
            if source.get_type_name() == "Constant" and source.get_element_type().bitwidth == 16:
                node.get_rt_info()["decompression_0"] = True


class _FileStream(io.BytesIO):
    """export_model takes only a BytesIO, which would hold a second copy of the weights."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file = file
        self.error: OSError | None = None  # C++ streams swallow exceptions

    def write(self, data: Any) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = error
            raise

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()


class OpenVINO:
    precisions = frozenset(Precision)
    device = devices.CPU
    describes = True
    int8_decoder = True

    def __init__(self, device: torch.device | None, target: str | None) -> None:
        devices.refuse_target(target)
        if device not in (None, devices.CPU):
            raise Unavailable(f"it runs on the CPU, not on {device}. Leave out --device")

    def require(self, running: bool) -> None:
        import_openvino()

    def rank(self) -> int:
        return 30

    def native(self) -> frozenset[Precision]:
        return devices.cpu_floats() | {Precision.INT8}

    def lowering(self, floats: Precision, precision: Precision) -> Lowering:
        # OpenVINO makes BF16 from an FP32 graph itself, and knows which operators to spare.
        graph = Precision.FP32 if floats is Precision.BF16 else floats
        int8, features = precision is Precision.INT8, devices.cpu_features()
        # On x86, OpenVINO 2026.5's convolutions beat its MatMul: a little with VNNI, and far
        # without. They need unsigned inputs (signed ones give wrong values and load slowly), and
        # so biases too large for FP16.
        x86 = int8 and "sse2" in features and "amx_int8" not in features and graph is Precision.FP32
        return Lowering(
            graph,
            paired_int8=int8 and devices.cpu_lacks_vnni(),
            linears_as_convolutions=x86,
            unsigned_int8=x86,
            cut_unet=True,
        )

    def identity(self) -> Json:
        return {"openvino": import_openvino().get_version(), "cpu": devices.cpu_features()}

    def build(self, job: Job, folder: Path) -> Kernels | None:
        model = _core().read_model(job.onnx())
        model.reshape({n: list(zip(*job.bounds(n), strict=True)) for n in job.component.inputs})
        _keep_weights_narrow(model)
        compiled = _core().compile_model(model, "CPU", self._config(job))
        del model
        with (folder / f"{job.stem}.blob").open("wb") as file:
            stream = _FileStream(file)
            try:
                compiled.export_model(stream)
            finally:
                if stream.error:
                    raise stream.error
        listing = try_listing(job, lambda: listing_of(compiled, job.onnx()))
        if listing is None:
            return None
        save_listing(job, folder, listing)
        matrices = [kernel for kernel in listing.kernels if kernel.work is Work.MATRIX]
        return checked(job, listing, sum(k.precision is Precision.INT8 for k in matrices))

    def load(self, job: Job, folder: Path) -> Engine:
        return self._open(job, folder)[0]

    def describe(self, job: Job, folder: Path) -> Listing:
        return load_listing(job, folder)

    def time_kernels(self, job: Job, folder: Path, inputs: Tensors, calls: int) -> list[Call]:
        known = {kernel.name: kernel for kernel in self.describe(job, folder).kernels}
        run, request = self._open(job, folder, PERF_COUNT=True)
        totals: list[list[float]] = []
        for count in range(1, calls + 2):
            run(inputs)
            counters = request.profiling_info  # each is the mean of all calls so far
            totals.append([1000 * count * x.real_time.total_seconds() for x in counters])
        ran = {
            index: known.get(x.node_name) or unlisted(x.node_name, x.node_type)
            for index, x in enumerate(counters)
            if x.node_name in known or x.real_time
        }
        return [
            [(kernel, max(after[index] - before[index], 0)) for index, kernel in ran.items()]
            for before, after in pairwise(totals)
        ]

    def _open(self, job: Job, folder: Path, **options: Any) -> tuple[Engine, Any]:
        with (folder / f"{job.stem}.blob").open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        blob = import_openvino().Tensor(np.frombuffer(mapped, np.uint8), shared_memory=True)
        compiled = _core().import_model(blob, "CPU", self._config(job) | options)
        request = compiled.create_infer_request()
        if sys.platform == "linux":
            # Most weights now have a repacked copy. The rest are read back in when they are used.
            mapped.madvise(mmap.MADV_DONTNEED)

        bound: dict[str, tuple[Tensor, Any]] = {}  # each input, and the array read in place

        # The weights are read in place, so the mapping must live as long as the engine.
        def run(inputs: Mapping[str, Tensor], _weights: object = mapped) -> Tensors:
            for name, x in inputs.items():
                if name not in bound or bound[name][0] is not x:  # most stay from step to step
                    array = x.contiguous().numpy()
                    request.set_tensor(name, import_openvino().Tensor(array, shared_memory=True))
                    bound[name] = x, array
            outputs = request.infer()
            return {name: torch.from_numpy(outputs[name]) for name in job.component.outputs}

        return run, request

    def _config(self, job: Job) -> dict[str, Any]:
        bf16 = job.floats is Precision.BF16 and job.floats in self.native()
        return {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": devices.cpu_threads(),
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # quantize what the recipe says, and no more
            "ENABLE_CPU_PINNING": False,  # pinned, two runs on one machine take the same cores
        }
