"""diffusers' schedulers, set up from the checkpoint's own config."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import diffusers
import torch
from torch import Tensor

from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.settings import SCHEDULERS, ImageSettings, scheduler_name

REFINER_START = 0.8
NOISE_LEVELS = ("beta_start", "beta_end", "beta_schedule", "rescale_betas_zero_snr")


@dataclass(frozen=True)
class Leg:
    """The steps that one UNet makes."""

    unet: str
    scheduler: Any  # fresh, as it keeps a history
    steps: range  # among its timesteps

    @classmethod
    def whole(cls, scheduler: Any) -> Leg:
        return cls("unet", scheduler, range(len(scheduler.timesteps)))


def legs_of(checkpoint: Checkpoint, image: ImageSettings, spread: bool = False) -> list[Leg]:
    """The base model's, and the refiner's if there is one. `spread` is for calibration."""
    config = dict(checkpoint.configs["scheduler"])
    if image.timestep_spacing:
        config["timestep_spacing"] = image.timestep_spacing

    def made(own: Mapping[str, Any]) -> Any:
        if spread:
            return spread_scheduler(own, image.steps)
        return make_scheduler(own, image.scheduler, image.steps)

    base, run = made(config), int(image.steps * image.share)
    kind = type(base).__name__
    karras = kind.startswith("DPMSolver") and base.config.use_karras_sigmas
    if image.timestep_spacing and (karras or kind.startswith(("LCM", "TCD", "EDM"))):
        raise BytefusionError(f"{sampler_name(base)} has its own steps. Drop --timestep-spacing.")
    if image.share and not run:
        raise BytefusionError(
            f"A strength of {image.share:g} leaves none of {image.steps} steps. Raise --steps, or "
            "--strength up to 1."
        )
    last = len(base.timesteps)
    first = (image.steps - run) * base.order if run else last
    if "refiner" not in checkpoint.parts:
        if image.refiner_start is not None:
            raise BytefusionError("--refiner-start needs a --refiner.")
        legs = [Leg("unet", base, range(first, last))]
    else:
        middle = max(first, _hand_off(base, image))
        refiner = made(_for_refiner(checkpoint, config))
        legs = [
            Leg("unet", base, range(first, middle)),
            Leg("refiner", refiner, range(middle, last)),
        ]
    for leg in legs:
        if hasattr(leg.scheduler, "set_begin_index"):
            leg.scheduler.set_begin_index(leg.steps.start)
    return legs


def _hand_off(scheduler: Any, image: ImageSettings) -> int:
    """The first step whose timestep is past that share of the noise, as in diffusers."""
    share = REFINER_START if image.refiner_start is None else image.refiner_start
    levels = scheduler.config.num_train_timesteps
    later = int((scheduler.timesteps < round(levels - share * levels)).sum())
    if not later and share < 1:
        raise BytefusionError(
            f"None of these {image.steps} steps comes after --refiner-start {share:g}, so the "
            "refiner would not run. Lower it, or raise --steps."
        )
    # A second-order step has two timesteps, which must stay together.
    return (
        len(scheduler.timesteps) - later - bool(later and scheduler.order == 2 and later % 2 == 0)
    )


def _for_refiner(checkpoint: Checkpoint, base: Mapping[str, Any]) -> dict[str, Any]:
    """It goes on with the base model's latents, so with its steps."""
    own = checkpoint.configs["refiner_scheduler"]
    for key in NOISE_LEVELS:
        if (own.get(key) or None) != (base.get(key) or None):
            raise BytefusionError(
                f"The refiner cannot take over from {checkpoint.name}: their noise schedules "
                f"differ in {key} ({own.get(key)!r} and {base.get(key)!r})."
            )
    return {**base, "prediction_type": own.get("prediction_type", "epsilon")}


def make_scheduler(config: Mapping[str, Any], name: str | None, steps: int) -> Any:
    """A fresh scheduler with its timesteps set. With no `name`, it is the checkpoint's own."""
    return copy.deepcopy(_unused_scheduler(json.dumps(dict(config)), name, steps))


@lru_cache(32)  # diffusers takes milliseconds to make one, and each image needs several
def _unused_scheduler(config_text: str, name: str | None, steps: int) -> Any:
    config = json.loads(config_text)
    class_name, overrides = (
        SCHEDULERS[scheduler_name(name)] if name else (config["_class_name"], {})
    )
    if name and config["_class_name"].startswith("EDM"):
        raise BytefusionError(
            f"{name} does not follow this model's EDM noise schedule. Leave out --scheduler."
        )
    # DDIM and DDPM clip to the range of pixels unless told not to, and these are latents.
    settings = {"clip_sample": False, **config, **overrides}
    try:
        kind = getattr(diffusers, class_name)
        # It would warn of each setting that only another class has.
        own = {*inspect.signature(kind).parameters, "_use_default_values"}
        if settings.get("rescale_betas_zero_snr") and "rescale_betas_zero_snr" not in own:
            raise TypeError("it has no schedule with zero terminal SNR")
        scheduler = kind.from_config({key: settings[key] for key in own & settings.keys()})
        scheduler.set_timesteps(steps)
        if not hasattr(scheduler, "scale_model_input"):
            raise TypeError("it is not a scheduler for this kind of model")
    except Exception as error:  # diffusers raises many types for settings that it cannot take
        raise BytefusionError(
            f"{class_name} cannot run {steps} steps with this model ({error}). "
            "Choose another --scheduler or --steps."
        ) from error
    _reject_epsilon_at_zero_snr(scheduler)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    return scheduler


def _reject_epsilon_at_zero_snr(scheduler: Any) -> None:
    """Recovering the sample from predicted noise divides by the signal level, which gives NaN."""
    if scheduler.config.get("prediction_type") != "epsilon":
        return
    signal_levels = getattr(scheduler, "alphas_cumprod", None)
    if signal_levels is not None and signal_levels[int(scheduler.timesteps[0])] == 0:
        raise BytefusionError(
            f"{type(scheduler).__name__} starts at zero SNR (rescale_betas_zero_snr), where its "
            "prediction_type, epsilon, is undefined. If the model predicts v, add "
            "--prediction-type v_prediction. Otherwise correct its scheduler_config.json."
        )


def spread_scheduler(config: Mapping[str, Any], steps: int) -> Any:
    """The checkpoint's scheduler, made to start at the noisiest timestep however few the steps."""
    spread = dict(config)
    if steps == 1 or config.get("timestep_spacing", "leading") == "leading":
        spread["timestep_spacing"] = "linspace" if steps > 1 else "trailing"
    try:
        return make_scheduler(spread, None, steps)
    except BytefusionError:  # it needs a package that is not here; any other visits the same noise
        return make_scheduler(spread, "Euler", steps)


def stepper(
    scheduler: Any, generators: list[torch.Generator]
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The next latents, from a prediction, its timestep and the latents."""
    takes_generator = "generator" in inspect.signature(scheduler.step).parameters
    extra = {"generator": generators} if takes_generator else {}
    return lambda *inputs: scheduler.step(*inputs, **extra, return_dict=False)[0]


def sampler_name(scheduler: Any) -> str:
    """The name that WebUI tools know this scheduler by."""
    plain = type(scheduler).__name__
    names = {class_name: name for name, (class_name, _) in SCHEDULERS.items()}
    name = names.get(plain, plain)
    webui = {"EulerA": "Euler a", "LMSD": "LMS", "PNDM": "PLMS", "DPM++2M-Karras": "DPM++ 2M"}
    karras = hasattr(scheduler, "_convert_to_karras") and scheduler.config.get("use_karras_sigmas")
    return webui.get(name, name) + (" Karras" if karras else "")
