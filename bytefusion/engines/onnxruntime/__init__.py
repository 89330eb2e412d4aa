"""The ONNX Runtime back end: portable, with real INT8 kernels on a CPU."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bytefusion.engines import devices
from bytefusion.engines.job import Job
from bytefusion.engines.kernels import checked, try_listing
from bytefusion.engines.protocol import Call, Kernels, Listing, Unavailable, library
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import Engine, Tensors
from bytefusion.precision import Precision
from bytefusion.store import Json

CUDA_PROVIDER = "CUDAExecutionProvider"
_OPTIMIZED = "optimized.onnx"


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return library("onnxruntime", "onnxruntime", "onnxruntime")


def open_session(
    path: Path, device: torch.device, sizes: Mapping[str, int], notes: Path | None = None
) -> Any:
    """With `notes`, it writes its optimized graph and its profile into that folder."""
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = devices.cpu_threads()
    # Its own Q/DQ fusion finds few of these layers, and comes out slower than float.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Idle sessions would otherwise spin, and take cores from the one that is running.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for axis, size in sizes.items():
        options.add_free_dimension_override_by_name(axis, size)
    if notes is not None:
        options.optimized_model_filepath = str(notes / _OPTIMIZED)
        weights = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(weights, f"{_OPTIMIZED}.data")
        options.enable_profiling, options.profile_file_prefix = True, str(notes / "profile")
    cuda = device.type == "cuda"
    provider = (CUDA_PROVIDER, {"device_id": device.index}) if cuda else "CPUExecutionProvider"
    session = ort.InferenceSession(path, options, [provider], enable_fallback=False)
    if cuda and CUDA_PROVIDER not in session.get_providers():
        raise RuntimeError("its CUDA provider did not start")
    return session


def _sizes(job: Job) -> dict[str, int]:
    return job.component.sizes(job.shapes)


class OnnxRuntime:
    precisions = frozenset(Precision) - {Precision.BF16}
    describes = True
    int8_decoder = True

    def __init__(self, device: torch.device | None, target: str | None) -> None:
        devices.refuse_target(target)
        self._asked = device

    @property
    def device(self) -> torch.device:
        if self._asked is None and torch.cuda.is_available() and self._has_cuda():
            return devices.best_device()
        return self._asked or devices.CPU

    def require(self, running: bool) -> None:
        import_onnxruntime()
        devices.require_device(self.device)
        if self.device.type == "cuda" and not self._has_cuda():
            raise Unavailable(
                "this ONNX Runtime has no CUDA. Run: pip uninstall onnxruntime, then "
                "pip install onnxruntime-gpu (bytefusion's [onnxruntime-gpu] extra)"
            )

    def rank(self) -> int:
        return 60 if self.device.type == "cuda" else 20

    def native(self) -> frozenset[Precision]:
        cuda = self.device.type == "cuda"
        return frozenset(
            {Precision.FP32, Precision.FP16} if cuda else {Precision.FP32, Precision.INT8}
        )

    def lowering(self, floats: Precision, precision: Precision) -> Lowering:
        if self.device.type == "cuda":  # a cut UNet's keys and values would go by way of the host
            return Lowering(floats)
        int8 = precision is Precision.INT8
        paired = int8 and devices.cpu_lacks_vnni()
        return Lowering(floats, paired, unsigned_int8=int8, integer_operators=int8, cut_unet=True)

    def identity(self) -> Json:
        versions = {"onnxruntime": import_onnxruntime().__version__}
        return versions | {"device": self.device.type, "cpu": devices.cpu_features()}

    def build(self, job: Job, folder: Path) -> Kernels | None:
        job.onnx()  # the ONNX file is the engine
        # Listing its kernels costs as much as loading it, which only 8 bits give a reason for.
        if job.recipe() is None:
            return None
        listing = try_listing(job, lambda: self.describe(job, folder))
        return None if listing is None else checked(job, listing)

    def load(self, job: Job, folder: Path) -> Engine:
        session, device = open_session(job.onnx(), self.device, _sizes(job)), self.device
        names = list(job.component.outputs)

        def run(inputs: Mapping[str, Tensor]) -> Tensors:
            outputs = session.run(names, {name: x.cpu().numpy() for name, x in inputs.items()})
            return {n: torch.from_numpy(y).to(device) for n, y in zip(names, outputs, strict=True)}

        return run

    def describe(self, job: Job, folder: Path) -> Listing:
        return self._watch(job, [])[0]

    def time_kernels(self, job: Job, folder: Path, inputs: Tensors, calls: int) -> list[Call]:
        if self.device.type == "cuda":
            raise Unavailable("on CUDA, its profiler times each kernel's launch and not its work")
        return self._watch(job, [inputs] * (1 + calls))[1][1:]

    def _watch(self, job: Job, calls: list[Tensors]) -> tuple[Listing, list[Call]]:
        from bytefusion.engines.onnxruntime.listing import calls_of, listing_of  # imports onnx

        job.scratch.mkdir(parents=True, exist_ok=True)
        # In the cache, as the optimized graph comes with a copy of the weights.
        with tempfile.TemporaryDirectory(dir=job.scratch) as notes:
            session = open_session(job.onnx(), self.device, _sizes(job), Path(notes))
            for inputs in calls:
                session.run(None, {name: x.numpy() for name, x in inputs.items()})
            profile = Path(session.end_profiling())
            listing = listing_of(Path(notes, _OPTIMIZED), job.onnx())
            return listing, calls_of(profile, listing.kernels)

    @staticmethod
    def _has_cuda() -> bool:
        return CUDA_PROVIDER in import_onnxruntime().get_available_providers()
