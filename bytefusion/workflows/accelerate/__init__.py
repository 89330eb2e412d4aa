"""Puts engines behind the modules of a diffusers pipeline."""

from __future__ import annotations

from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.reports.latency import Latency
from bytefusion.settings import BuildSettings, given
from bytefusion.workflows.accelerate.copies import Copies
from bytefusion.workflows.accelerate.methods import take_over
from bytefusion.workflows.accelerate.model import Model, is_refiner, modules_of, require_sdxl
from bytefusion.workflows.accelerate.runner import Runner
from bytefusion.workflows.accelerate.seats import Seat, seat_of

_IN_DIFFUSERS = {
    "loras": "Call pipe.load_lora_weights(), before or after.",
    "vae": "Set pipe.vae to an AutoencoderKL, before or after.",
    "refit": "Its LoRAs are merged into the weights, so each set has engines of its own.",
    "model_config": "Give it to from_single_file() as config.",
    "prediction_type": "Set it in the config of pipe.scheduler.",
    "controlnet": "Use StableDiffusionXLControlNetPipeline.from_pipe(pipe, controlnet=net).",
}


def accelerate[Pipe](pipe: Pipe, *, refiner: Any = None, **options: Any) -> Pipe:
    """Changes an SDXL pipeline in place, and its refiner's pipeline if that is given.

    `options` are those of `Pipeline.load`. Engines are built or loaded at the first call with each
    shape, from the weights that the modules hold at that call.
    """
    settings = _settings(pipe, options)
    base = _modules(pipe, refiner=False)
    second = {} if refiner is None else _modules(refiner, refiner=True)
    seated = [*base.items(), *second.items()]
    copies: dict[Any, tuple[str, Copies]] = {}
    for part, module in seated:
        copies.setdefault(module, (part, Copies(part, module)))
    cast = {part: copies[module][1] for part, module in (base | second | base).items()}
    runner = Runner(Model.of(pipe, refiner), settings, cast)
    runner.stages.warn_of_emulation()
    for module, (part, own) in copies.items():  # last, so that a refusal leaves the pipeline stock
        take_over(module, seat := Seat(runner, part, own))
        seat.owners.update(filter(None, (pipe, refiner)))
    return pipe


def last_latency(pipe: Any) -> Latency:
    """Where the time of an accelerated pipeline's last call went."""
    seat = seat_of(getattr(pipe, "unet", None))
    if seat is None or seat.runner.latency is None:
        raise BytefusionError(
            f"This {type(pipe).__name__} has finished no call on engines. "
            "Give it to accelerate(), and call it."
        )
    return seat.runner.latency


def _settings(pipe: Any, options: dict[str, Any]) -> BuildSettings:
    asked = given(BuildSettings, options)
    for name, way in _IN_DIFFUSERS.items():
        if asked.get(name, False) is not False:
            raise BytefusionError(
                f"accelerate has no option {name!r}, as it runs the pipeline's own modules. {way}"
            )
    require_sdxl(pipe)
    if pipe.device.index:  # back ends take the first GPU unless they are told
        asked.setdefault("device", str(pipe.device))
    settings = BuildSettings(**asked)
    settings.warn_of_unused()
    return settings


def _modules(pipe: Any, refiner: bool) -> dict[str, Any]:
    if refiner and not (hasattr(pipe, "unet") and is_refiner(pipe)):
        raise BytefusionError(
            f"refiner takes the refiner's own pipeline, which this {type(pipe).__name__} is not. "
            "Load it with StableDiffusionXLImg2ImgPipeline.from_pretrained()."
        )
    if is_refiner(pipe) and not refiner:
        raise BytefusionError(
            "This pipeline is a refiner, which is calibrated on its base model's latents. "
            "Accelerate both at once: accelerate(base, refiner=pipe)."
        )
    needed = (
        "text_encoder_2",
        "tokenizer_2",
        "vae",
        *("text_encoder", "tokenizer") * (not refiner),
    )
    for name in needed:
        if getattr(pipe, name, None) is None:
            raise BytefusionError(
                f"pipe.{name} is None, and calibration and the engines' checks need it. "
                "Load the whole pipeline."
            )
    return modules_of(pipe)
