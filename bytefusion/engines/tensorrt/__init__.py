"""TensorRT 10 and 11 and TensorRT-RTX, which share one implementation."""

from __future__ import annotations

import platform
import re
from dataclasses import replace
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from bytefusion.engines import devices, driver
from bytefusion.engines.job import Job
from bytefusion.engines.kernels import load_listing
from bytefusion.engines.protocol import Call, Kernel, Kernels, Listing, Unavailable, Work, library
from bytefusion.engines.tensorrt import cuda
from bytefusion.engines.tensorrt.build import build_engine, plan_file
from bytefusion.engines.tensorrt.listing import from_inspector
from bytefusion.engines.tensorrt.lowering import get_classic_lowering, lowering_for
from bytefusion.engines.tensorrt.run import Runner, Session
from bytefusion.errors import BytefusionError
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import Engine, Tensors
from bytefusion.precision import Precision
from bytefusion.store import Json, key_of

_TURING = 75  # the compute capability


class TensorRT:
    _LIBRARY = ("tensorrt", "tensorrt", "tensorrt")
    describes = True

    def __init__(self, device: torch.device | None, target: str | None) -> None:
        if device == devices.CPU:
            raise Unavailable("it runs on an NVIDIA GPU, not on the CPU. Leave out --device")
        self._gpu = device or torch.device("cuda:0")
        self._target = self._parse_target(target)
        # With no GPU here, calibration for a --target runs on the CPU.
        self.device = self._gpu if torch.cuda.is_available() else devices.CPU

    @cached_property
    def _trt(self) -> Any:
        return library(*self._LIBRARY)

    @property
    def _capability(self) -> int | None:
        if self._target is None and torch.cuda.is_available():
            devices.require_device(self._gpu)
            return devices.compute_capability(self._gpu)
        return self._target

    @property
    def precisions(self) -> frozenset[Precision]:
        capability = self._capability
        return frozenset(Precision) if capability is None else devices.gpu_precisions(capability)

    @property
    def int8_decoder(self) -> bool:
        return not self.lowering(Precision.FP16, Precision.INT8).float_convolutions

    def require(self, running: bool) -> None:
        if not [10, 8] <= [int(part) for part in self._trt.__version__.split(".")[:2]] < [12]:
            raise Unavailable(
                f"TensorRT {self._trt.__version__} is not supported. "
                "Run: pip install 'tensorrt>=10.8,<12'"
            )
        self._require_gpu()
        if (capability := devices.compute_capability(self._gpu)) < _TURING:
            raise Unavailable(f"it needs sm75 or newer, and {self._gpu} is sm{capability}")

    def rank(self) -> int:
        return 90

    def native(self) -> frozenset[Precision]:
        return self.precisions

    def lowering(self, floats: Precision, precision: Precision) -> Lowering:
        return get_classic_lowering(floats, precision)

    def get_default_optimization_level(self, precision: Precision) -> int:
        """Return the level that NVIDIA's demoDiffusion builds with. 3 is the builder's default."""
        return 4 if precision.quantized else 3

    def identity(self) -> Json:
        return self._portable_identity() | {"gpu": torch.cuda.get_device_name(self._gpu)}

    def build(self, job: Job, folder: Path) -> Kernels | None:
        timings = job.scratch / f"tensorrt-timings-{key_of(self.identity())}"
        with torch.cuda.device(self._gpu):
            return build_engine(
                self._trt,
                job,
                folder,
                timing_cache=timings,
                inspected=lambda: self.load(job, folder).inspected(),
            )

    def load(self, job: Job, folder: Path) -> Runner:
        return Runner(self._session, job, plan_file(job, folder))

    def refit(self, engine: Engine, job: Job) -> None:
        assert isinstance(engine, Runner)
        engine.refit(job)

    def describe(self, job: Job, folder: Path) -> Listing:
        return load_listing(job, folder)

    def time_kernels(self, job: Job, folder: Path, inputs: Tensors, calls: int) -> list[Call]:
        runner = self.load(job, folder)
        # TensorRT-RTX compiles as it loads, so the builder's names may not be those that run.
        known = {kernel.name: kernel for kernel in from_inspector(runner.inspected())}
        return [
            [(known.get(name) or Kernel(name, Work.OTHER, (), name), ms) for name, ms in times]
            for times in [runner.layer_times(inputs) for _ in range(1 + calls)][1:]
        ]

    @cached_property
    def _session(self) -> Session:
        return Session(self._trt, cuda.Gpu(self._gpu))

    def _require_gpu(self) -> None:
        """TensorRT's wheel can need a newer CUDA, and so a newer driver, than PyTorch's."""
        devices.require_device(self._gpu)
        module_name = self._LIBRARY[0]
        for cuda_major in sorted(driver.MIN_DRIVER_VERSIONS):
            if any(distributions(name=f"{module_name}_cu{cuda_major}_libs")):
                if problem := driver.describe_outdated_driver(module_name, cuda_major):
                    raise Unavailable(problem)
                return

    def _portable_identity(self) -> dict[str, Any]:
        system = f"{platform.system()} {platform.machine()}"
        return {"version": self._trt.__version__, "system": system, "sm": self._capability}

    def _parse_target(self, target: str | None) -> int | None:
        devices.refuse_target(target)
        return None


class TensorRTRTX(TensorRT):
    """Builds with no GPU. Its kernels are compiled when an engine is loaded."""

    _LIBRARY = ("tensorrt_rtx", "tensorrt-rtx-cu13", "rtx")

    @property
    def precisions(self) -> frozenset[Precision]:
        if self._capability == _TURING:  # TensorRT-RTX 1.7: "FP32 GEMM is not supported"
            return super().precisions - {Precision.FP32}
        return super().precisions

    def require(self, running: bool) -> None:
        known = [name.lower() for name in self._trt.ComputeCapability.__members__ if "SM" in name]
        if running or self._target is None:
            try:
                self._require_gpu()
            except Unavailable as error:
                raise Unavailable(f"{error}. `build --target sm89` needs no GPU") from error
            here = devices.compute_capability(self._gpu)
            if here != self._capability:
                raise Unavailable(f"{self._gpu} is sm{here}, not sm{self._target}. Drop --target")
        if f"sm{self._capability}" not in known:
            raise Unavailable(f"it builds for {', '.join(known)}, not for sm{self._capability}")

    def rank(self) -> int:
        return 80

    def lowering(self, floats: Precision, precision: Precision) -> Lowering:
        lowering = lowering_for(floats, precision)
        if precision is Precision.INT8 and self._capability == _TURING:
            # TensorRT-RTX 1.7 would compute them in FP16, after quantizing their inputs.
            reason = "TensorRT-RTX has no INT8 convolutions for sm75"
            return replace(lowering, float_convolutions=reason)
        return lowering

    def identity(self) -> Json:
        return self._portable_identity()

    def build(self, job: Job, folder: Path) -> Kernels | None:
        try:
            return build_engine(self._trt, job, folder, capability=self._capability)
        except RuntimeError as error:
            # TensorRT-RTX 1.7 calls the driver for any refittable graph, even of one node.
            if job.refittable and "CUDA_SUCCESS" in str(error) and self.device == devices.CPU:
                raise BytefusionError(
                    f"TensorRT-RTX {self._trt.__version__} cannot build refittable engines with no "
                    "GPU. Build on a machine with one, or leave out --refit."
                ) from error
            raise

    def _parse_target(self, target: str | None) -> int | None:
        if target is None:
            return None
        if not (match := re.fullmatch(r"sm_?([0-9]{2,3})", target.lower())):
            raise BytefusionError(f"--target {target!r} is not a compute capability such as sm89.")
        return int(match[1])
