"""Which runner serves a module, and as which part of the model."""

from __future__ import annotations

import inspect
import logging
from dataclasses import dataclass, field
from typing import Any, NoReturn
from weakref import WeakSet

from diffusers import DiffusionPipeline

from bytefusion.errors import BytefusionError
from bytefusion.workflows.accelerate.copies import Copies
from bytefusion.workflows.accelerate.runner import Runner

log = logging.getLogger(__name__)

ATTRIBUTE = "_bytefusion"


@dataclass
class Seat:
    """Kept on the module, which pipelines from `from_pipe` share."""

    runner: Runner
    part: str
    copies: Copies
    owners: WeakSet[Any] = field(default_factory=WeakSet)  # the pipelines that it has served
    warned: WeakSet[Any] = field(default_factory=WeakSet)

    def __reduce__(self) -> NoReturn:
        raise BytefusionError(
            "An accelerated module cannot be copied or pickled. Copy the pipeline before "
            "accelerate(), or use save_pretrained()."
        )


def seat_of(module: Any) -> Seat | None:
    seat: Seat | None = getattr(module, "__dict__", {}).get(ATTRIBUTE)
    return seat


def calling_pipeline(module: Any) -> Any:
    """The one that is calling `module` as its own, or None.

    diffusers tells a module nothing when `from_pipe` or an assignment puts it beside new ones,
    which would then run in PyTorch unnoticed. So this looks up the stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            pipe := frame.f_locals.get("self"), DiffusionPipeline
        ):
            nets = getattr(getattr(pipe, "controlnet", None), "nets", ())
            return pipe if any(own is module for own in (*vars(pipe).values(), *nets)) else None
    return None


def runner_for(pipe: Any, seat: Seat) -> Runner | None:
    """None for a pipeline that only borrows the module in `seat`."""
    if unet := seat_of(getattr(pipe, "unet", None)):
        return unet.runner
    if pipe in seat.owners:
        return seat.runner
    if pipe not in seat.warned:
        seat.warned.add(pipe)
        log.warning(
            "This %s shares its %s with an accelerated pipeline, and its denoiser runs in "
            "PyTorch. Accelerate it too; for a refiner: accelerate(base, refiner=pipe).",
            *(type(pipe).__name__, seat.part),
        )
    return None
