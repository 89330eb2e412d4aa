"""Corrections to the scheduler config that a model is published with."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bytefusion.models.part import Part

log = logging.getLogger(__name__)

# The scheduler with the same solver on SDXL's discrete noise schedule, by EDM class.
_DISCRETE_CLASSES = {
    "EDMDPMSolverMultistepScheduler": "DPMSolverMultistepScheduler",
    "EDMEulerScheduler": "EulerDiscreteScheduler",
}
_EDM_DEFAULTS = {
    "sigma_min": 0.002,
    "sigma_max": 80.0,
    "sigma_data": 0.5,
    "sigma_schedule": "karras",
    "rho": 7.0,
}


def replace_config(scheduler: Part, config: Mapping[str, Any]) -> Part:
    """Return `scheduler` with `config`. A config that differs from its file's enters its digest."""
    if config == scheduler.config:
        return scheduler
    return replace(scheduler, config=config, original="scheduler")


def correct_scheduler_class(
    model_name: str, scheduler: Part, vae_config: Mapping[str, Any]
) -> Part:
    """Replace an EDM class in the config of a model that was trained on a beta schedule.

    diffusers saves such a config after `EDM...Scheduler.from_config(pipe.scheduler.config)`. A
    model that was trained with EDM has no betas, its own sigmas, or normalized latents.
    """
    config = scheduler.config
    class_name = config["_class_name"]
    has_own_sigmas = any(config.get(key) not in (None, x) for key, x in _EDM_DEFAULTS.items())
    is_edm_model = "beta_start" not in config or has_own_sigmas or vae_config.get("latents_mean")
    if class_name not in _DISCRETE_CLASSES or is_edm_model:
        return scheduler
    discrete_class = _DISCRETE_CLASSES[class_name]
    log.warning(
        "The scheduler config of %s names %s, but has the betas of a model that was not trained "
        "with EDM. It is read as a config of %s.",
        *(model_name, class_name, discrete_class),
    )
    discrete_config = {key: value for key, value in config.items() if key not in _EDM_DEFAULTS}
    return replace_config(scheduler, discrete_config | {"_class_name": discrete_class})
