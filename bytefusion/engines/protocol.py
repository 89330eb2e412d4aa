"""What a back end provides. They register in the `bytefusion.backends` entry-point group."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from bytefusion.engines.job import Job
from bytefusion.errors import BytefusionError
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import Engine, Tensors
from bytefusion.precision import Precision
from bytefusion.store import Json


class Unavailable(BytefusionError):
    """A back end cannot work on this machine. The message says how to fix that."""


@dataclass(frozen=True)
class Kernels:
    """What an engine compiled to."""

    total: int
    eight_bit: int
    per_prompt: int = 0  # of the total; the others run at every call
    weight_bytes: int = 0  # by the builder's own figures, and 0 where it gives none
    scratch_bytes: int = 0


class Work(StrEnum):
    """What a kernel spends its time on."""

    MATRIX = "matrix"  # linears, convolutions, or one product of an attention that is not fused
    ATTENTION = "attention"  # both products and the softmax, fused
    QUANTIZE = "quantize"  # to or from 8 bits, and nothing else
    REFORMAT = "reformat"  # moves or casts values, and nothing else
    SETUP = "setup"  # on weights, once, when the engine is loaded
    OTHER = "other"


PRODUCTS = (Work.MATRIX, Work.ATTENTION)


@dataclass(frozen=True)
class Kernel:
    """One launch.

    `modules` are paths in the component's stock module, such as `mid_block.resnets.0.conv1`. For
    MATRIX and ATTENTION they are exactly the linears, convolutions or attentions whose products
    it computes. Any other kernel names those that it works for, or none to go with the next.
    """

    name: str
    work: Work
    modules: tuple[str, ...]
    operator: str  # the same for all kernels that do the same thing, such as Gelu
    precision: Precision | None = None  # that it multiplies in; needed for MATRIX and ATTENTION
    implementation: str = ""  # the library's name for the code that it chose
    reference: bool = False  # that code is the library's slow, general fallback


@dataclass(frozen=True)
class Listing:
    """An engine's kernels, in the order that they run."""

    kernels: Sequence[Kernel]
    weight_bytes: int = 0
    scratch_bytes: int = 0


Call = Sequence[tuple[Kernel, float]]  # the kernels that ran, in order, with their milliseconds


class Backend(Protocol):
    """Constructing one and asking for its lowering must work without its library."""

    device: torch.device
    precisions: frozenset[Precision]  # all that it runs, natively or not
    int8_decoder: bool  # whether the VAE gains from INT8 too, so that `--int8` takes it in
    describes: bool  # if it is False or absent, the last two methods are never called
    shape_independent: bool  # whether any engine takes inputs of every shape; False if absent

    def __init__(self, device: torch.device | None, target: str | None) -> None: ...

    def require(self, running: bool) -> None:
        """Raise Unavailable unless it can build engines here and, if `running`, run them."""

    def rank(self) -> int:
        """`auto` takes the available back end with the highest rank."""

    def native(self) -> frozenset[Precision]:
        """The precisions that have kernels of their own on this device."""

    def lowering(self, floats: Precision, precision: Precision) -> Lowering:
        """For a component in `precision`, whose layers that are not quantized are in `floats`."""

    def identity(self) -> Json:
        """All about the library and the device that makes an engine unfit for another."""

    def build(self, job: Job, folder: Path) -> Kernels | None:
        """Write the engine into `folder`, and count its kernels if the library can.

        `kernels.checked` counts a Listing, and warns if 8-bit layers fell back to float.
        """

    def load(self, job: Job, folder: Path) -> Engine: ...

    def describe(self, job: Job, folder: Path) -> Listing:
        """What the engine built in `folder` compiled to. Unavailable says why it cannot tell."""

    def time_kernels(self, job: Job, folder: Path, inputs: Tensors, calls: int) -> list[Call]:
        """Load the engine, and time each kernel of `calls` calls that follow an untimed one.

        `inputs` are on `device`. Every call must list the same kernels.
        """


@runtime_checkable
class Refitting(Protocol):
    """What a back end adds to take `--refit`.

    A job that is `refittable` is built without its LoRAs, so `load` must put those in.
    """

    def refit(self, engine: Engine, job: Job) -> None:
        """Give an engine from `load` the weights in `job.onnx()`, whichever it holds now."""


@runtime_checkable
class Optimizing(Protocol):
    """What a backend adds to take `--optimization-level`. `build` reads it from the job."""

    def get_default_optimization_level(self, precision: Precision) -> int:
        """Return the level, from 0 to 5, for an engine in `precision`."""


def library(module: str, package: str, extra: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        owner = f" (bytefusion's [{extra}] extra)" if extra else ""
        raise Unavailable(
            f"{module} cannot be imported ({error}). Run: pip install {package}{owner}"
        ) from error
