"""The PyTorch back end: float, INT8 and FP8 with no other library, on a GPU or a CPU."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from bytefusion.engines import devices
from bytefusion.engines.job import Job
from bytefusion.engines.protocol import PRODUCTS, Call, Kernel, Listing
from bytefusion.engines.pytorch import profiling
from bytefusion.engines.pytorch.engine import TorchEngine
from bytefusion.engines.pytorch.kernels.gpu import get_gpu_spec, has_triton
from bytefusion.engines.pytorch.network import Network
from bytefusion.engines.pytorch.ops import TorchOps
from bytefusion.engines.pytorch.weights import FILE, write_quantized
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import Tensors
from bytefusion.precision import Precision
from bytefusion.settings import FLOATS
from bytefusion.store import Json

log = logging.getLogger(__name__)


class PyTorch:
    describes = True
    shape_independent = True
    int8_decoder = False  # its large maps take three times as long as in BF16, on a CPU

    def __init__(self, device: torch.device | None, target: str | None) -> None:
        devices.refuse_target(target)
        self.device = device or devices.best_device()
        gpu = self.device.type == "cuda" and torch.cuda.is_available()
        self.precisions = self.native() | set(FLOATS) if gpu else frozenset(Precision)

    def require(self, running: bool) -> None:
        devices.require_device(self.device)

    def rank(self) -> int:
        return 70 if self.device.type == "cuda" else 10

    def native(self) -> frozenset[Precision]:
        if self.device.type == "cpu":
            return devices.cpu_floats() | {Precision.INT8}
        devices.require_device(self.device)
        capability = devices.compute_capability(self.device)
        precisions = devices.gpu_precisions(capability)
        return precisions if capability >= 80 and has_triton() else precisions & set(FLOATS)

    def lowering(self, floats: Precision, precision: Precision) -> Lowering:
        return Lowering(floats, float_attention="PyTorch has no fused 8-bit attention")

    def identity(self) -> Json:
        return {
            "torch": torch.__version__,
            "device": self.device.type,
            "cpu": devices.cpu_features(),
        }

    def build(self, job: Job, folder: Path) -> None:
        """In float there is nothing to write: the checkpoint is the engine."""
        if recipe := job.recipe():
            write_quantized(job, recipe, self.device, folder)

    def load(self, job: Job, folder: Path) -> TorchEngine:
        if self.device.type == "cuda" and job.component.kind == "unet" and not has_triton():
            log.warning("Without Triton and a C compiler, torch runs float only, and unfused.")
        return TorchEngine(self._load_network(job, folder), uses_graphs=self.device.type == "cuda")

    def describe(self, job: Job, folder: Path) -> Listing:
        listing = profiling.list_kernels(self._load_network(job, folder), job)
        native = self.native()
        return replace(listing, kernels=[_mark_reference(k, native) for k in listing.kernels])

    def time_kernels(self, job: Job, folder: Path, inputs: Tensors, calls: int) -> list[Call]:
        timed = profiling.time_kernels(self._load_network(job, folder), inputs, calls)
        native = self.native()
        return [[(_mark_reference(kernel, native), ms) for kernel, ms in call] for call in timed]

    def _load_network(self, job: Job, directory: Path) -> Network:
        quantized = load_file(directory / FILE) if (directory / FILE).exists() else {}
        return Network(job.component, quantized, job.floats.dtype, self.device, self._create_ops())

    def _create_ops(self) -> TorchOps:
        if self.device.type != "cuda" or not has_triton():
            return TorchOps()
        from bytefusion.engines.pytorch.kernels.ops import TritonOps

        return TritonOps(get_gpu_spec(self.device))


def _mark_reference(kernel: Kernel, native: frozenset[Precision]) -> Kernel:
    return replace(kernel, reference=kernel.work in PRODUCTS and kernel.precision not in native)
