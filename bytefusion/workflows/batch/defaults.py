"""Removes the settings that only spell out a default, or that have no effect on the images."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from bytefusion.calibration.levels import INT8_FUSED_TOKENS
from bytefusion.engines import registry
from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.notices import collected
from bytefusion.pipelines.canvas import controls_of
from bytefusion.pipelines.fast_plan import usable_fast
from bytefusion.pipelines.schedulers import REFINER_START, legs_of
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import (
    CALIBRATION,
    DEFAULT_LEVEL,
    BuildSettings,
    ImageSettings,
    Place,
    scheduler_name,
)
from bytefusion.workflows.batch.identity import get_explicit_settings

_QUANTIZATION_ONLY = (*CALIBRATION, "statistics", "recipe", "float_precision", "mha_max_seq_len")
_USED_BY_FAST = ("calibration_prompts", "calibration_size", "calibration_images")
# Their defaults depend on the model or the device.
_RESOLVED_BY_STAGES = (
    "vae_tile",
    "vae_precision",
    "calibration_size",
    "calibration_steps",
    "prediction_type",
)
# Left unset to find those defaults. Some name files, which may be pipes that were already read.
_UNSET_FOR_DEFAULTS = (
    *_RESOLVED_BY_STAGES,
    *CALIBRATION,
    *("statistics", "recipe", "quant_level", "loras"),
)


class DefaultResolver:
    """`stages` is None if the images are generated on other machines.

    Then the defaults that depend on the device are unknown, and settings that state them are kept.
    """

    def __init__(
        self, model: Place, checkpoint: Checkpoint, settings: BuildSettings, stages: Stages | None
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._settings = settings
        self._stages = stages

    def describe_backend(self, image: ImageSettings) -> list[object]:
        """Return the backend, float precision and VAE tile size that the settings resolve to."""
        if self._stages is None:
            return [self._settings.backend.lower()]
        stages = self._stages
        return [stages.backend_name, stages.floats("unet"), _get_tile_size(stages, image)]

    @cached_property
    def has_default_backend(self) -> bool:
        if self._settings.backend.lower() == "auto":
            return True
        if self._stages is None:
            return False
        automatic = replace(self._default_settings, backend="auto")
        return registry.choose(automatic, True, True)[0] == self._stages.backend_name

    def get_effective_settings(self, image: ImageSettings) -> dict[str, Any]:
        """Return the build settings that change `image`, in one spelling, except the backend."""
        settings = self._settings
        values = get_explicit_settings(settings)
        redundant = {"backend", "refit"}
        if settings.level is None:
            is_fast = image.fast or image.fast_calls
            redundant |= set(_QUANTIZATION_ONLY) - set(_USED_BY_FAST if is_fast else ())
            float_name, float_precision = "precision", settings.asked or settings.floats_asked
        else:
            assert settings.asked is not None
            values["precision"] = settings.asked
            values["quant_level"] = settings.level
            float_name, float_precision = "float_precision", settings.floats_asked
            redundant |= self._find_redundant_quantization_settings(settings.asked)
        values[float_name] = float_precision
        values["vae_precision"] = settings.vae_asked
        if self._stages and float_precision is registry.native_float(self._stages.backend):
            redundant.add(float_name)
        values = {
            name: value
            for name, value in values.items()
            if value is not None and name not in redundant
        }
        return {
            name: value for name, value in values.items() if not self._is_model_default(name, image)
        }

    def normalize_image(self, image: ImageSettings) -> ImageSettings:
        """Return the settings of the same image, in one spelling and without explicit defaults."""
        if image.scheduler is not None:
            image = replace(image, scheduler=scheduler_name(image.scheduler))
        for name in ("scheduler", "timestep_spacing"):
            if getattr(image, name) is not None:
                unset: dict[str, Any] = {name: None}
                default_image = replace(image, **unset)
                expected = _describe_scheduler(self._checkpoint, image)
                if _describe_scheduler(self._checkpoint, default_image) == expected:
                    image = default_image
        if replace(image, strength=None).share == image.share:
            image = replace(image, strength=None)
        if image.refiner_start == REFINER_START:
            image = replace(image, refiner_start=None)
        if not image.negative_prompt_2 or image.negative_prompt_2 == image.negative_prompt:
            image = replace(image, negative_prompt_2=None)
        scales = [float(scale) for _, scale in controls_of(self._checkpoint, image)]
        image = replace(image, controlnet_scale=None if set(scales) <= {1} else scales)
        return self._normalize_fast(image)

    def _normalize_fast(self, image: ImageSettings) -> ImageSettings:
        if image.fast_calls is None:
            return image
        default_image = replace(image, fast=True, fast_calls=None)
        if self._stages:
            with collected():  # the worker reports the warnings
                default_call_count = usable_fast(self._stages, default_image).fast_calls
            if image.fast_calls == default_call_count:
                return default_image
        return replace(image, fast=False)

    def _find_redundant_quantization_settings(self, precision: Precision) -> set[str]:
        settings, recipe = self._settings, self._settings.edits
        has_float_attention = settings.level != 4 and recipe is None
        has_default_limit = (
            precision is Precision.INT8 and settings.mha_max_seq_len == INT8_FUSED_TOKENS
        )
        default_level = recipe.level if recipe and recipe.level else DEFAULT_LEVEL[precision]
        is_redundant = {
            "precision": recipe is not None and recipe.precision is not None,
            "quant_level": settings.level == default_level,
            "mha_max_seq_len": has_float_attention or has_default_limit,
        }
        return {name for name, value in is_redundant.items() if value}

    def _is_model_default(self, name: str, image: ImageSettings) -> bool:
        """Return whether the model, on this device, has the setting's value by default."""
        stages = self._stages
        if stages is None or name not in _RESOLVED_BY_STAGES or self._default_stages is None:
            return False
        if name == "calibration_size" and self._settings.calibration_prompts is not None:
            return False  # its default is then the number of those prompts
        default_value = _resolve_setting(name, self._default_stages, image)
        return _resolve_setting(name, stages, image) == default_value

    @cached_property
    def _default_settings(self) -> BuildSettings:
        defaults: dict[str, Any] = {
            field.name: field.default
            for field in fields(BuildSettings)
            if field.name in _UNSET_FOR_DEFAULTS
        }
        return replace(self._settings, precision=self._settings.asked, **defaults)

    @cached_property
    def _default_stages(self) -> Stages | None:
        assert self._stages is not None
        try:
            return Stages(
                self._model, replace(self._default_settings, backend=self._stages.backend_name)
            )
        except BytefusionError:  # the model cannot be opened without one of those settings
            return None


def _describe_scheduler(checkpoint: Checkpoint, image: ImageSettings) -> object:
    """Return a value that is equal for equal schedulers, or None if there can be none."""
    try:
        scheduler = legs_of(checkpoint, image)[0].scheduler
    except BytefusionError:
        return None
    config = {key: value for key, value in scheduler.config.items() if not key.startswith("_")}
    return type(scheduler), config


def _get_tile_size(stages: Stages, image: ImageSettings) -> int | None:
    return stages.tile_side if stages.tiled(image) else None


def _resolve_setting(name: str, stages: Stages, image: ImageSettings) -> object:
    """Return what one of _RESOLVED_BY_STAGES amounts to, whether or not it was given."""
    match name:
        case "vae_tile":
            return _get_tile_size(stages, image)
        case "vae_precision":
            return stages.precision("vae_encoder"), stages.precision("vae_decoder")
        case "calibration_size":
            return len(stages.effort.prompts)
        case "calibration_steps":
            return stages.effort.steps
        case "prediction_type":
            return _describe_scheduler(stages.checkpoint, image)
    raise ValueError(f"No rule resolves the setting {name}.")
