"""What a single file says of its noise schedule and of the model that it comes from.

diffusers 0.44 reads neither `v_pred` nor `ztsnr`, and so draws noise from such a file.
"""

from __future__ import annotations

from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import ALIASES
from bytefusion.models.header import Header
from bytefusion.models.part import Part
from bytefusion.models.scheduler_config import replace_config
from bytefusion.models.tensor_names import GUIDANCE_PROJECTION, PREFIXES

MARKERS = ("v_pred", "ztsnr", "edm_mean", "edm_std")
# kohya and OneTrainer write the first key, and ComfyUI the second.
_PREDICTION_KEYS = ("modelspec.prediction_type", "modelspec.predict_key")
_V_PREDICTION_VALUES = ("v", "v_pred", "v_prediction", "v-prediction")
_INPAINTING = "diffusers/stable-diffusion-xl-1.0-inpainting-0.1"
_PLAYGROUND = "playgroundai/playground-v2.5-1024px-aesthetic"


def home_of(header: Header) -> str:
    """The Hub model whose configs suit this checkpoint."""
    if header.shapes.get(PREFIXES["unet"] + "input_blocks.0.0.weight", ())[1:2] == (9,):
        return _INPAINTING
    if "edm_mean" in header.shapes:
        return _PLAYGROUND
    turbo = "turbo" in header.metadata.get("modelspec.architecture", "")
    return ALIASES["xl-turbo" if turbo else "xl-1.0"]


def marked(scheduler: Part, header: Header, prediction_type: str | None = None) -> Part:
    """Return `scheduler` as the file's markers change it. `prediction_type` overrides them."""
    if header.holds("edm_vpred."):
        raise BytefusionError(
            f"{header.path} seems to be CosXL (it has edm_vpred markers), whose noise schedule is "
            "not read from a file. Give --model a diffusers folder of it."
        )
    name = str(scheduler.config.get("_class_name"))
    if "edm_mean" in header.shapes and not name.startswith("EDM"):
        raise BytefusionError(
            f"{header.path} is marked as an EDM model, like Playground 2.5, and its config has "
            f"{name}. Give --model-config a folder with the configs of {_PLAYGROUND}."
        )
    changes: dict[str, Any] = {}
    stated_types = (header.metadata.get(key, "").strip().lower() for key in _PREDICTION_KEYS)
    if prediction_type:
        changes["prediction_type"] = prediction_type
    elif "v_pred" in header.shapes or any(value in _V_PREDICTION_VALUES for value in stated_types):
        changes["prediction_type"] = "v_prediction"
    if PREFIXES["unet"] + GUIDANCE_PROJECTION in header.shapes and name != "TCDScheduler":
        changes["_class_name"] = "LCMScheduler"  # the default configs are not an LCM's
    if "ztsnr" in header.shapes:
        # Only trailing steps start at the timestep of pure noise (Lin et al., 2023).
        changes |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    config = {**scheduler.config, **changes}
    if "ztsnr" in header.shapes and config.get("prediction_type", "epsilon") == "epsilon":
        raise BytefusionError(
            f"{header.path} has the ztsnr marker without v_pred, and a model that predicts noise "
            "cannot start from pure noise. If it predicts v, add --prediction-type v_prediction."
        )
    return replace_config(scheduler, config)
