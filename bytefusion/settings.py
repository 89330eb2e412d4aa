"""What a user can ask for, and its limits. Build settings stand apart from image settings."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bytefusion.errors import BytefusionError
from bytefusion.precision import LEVELS, Precision
from bytefusion.recipe_file import RecipeFile, read_recipe
from bytefusion.values import expanded, number, plain, several, whole

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

Place = str | os.PathLike[str]
type Picture = Place | Image
Loras = Place | Sequence[Place | tuple[Place, float]]

DEFAULT_LEVEL = {Precision.INT8: 2.5, Precision.FP8: 4}
FLOATS = tuple(p for p in Precision if not p.quantized)
PERCEPTUAL_MODEL = "facebook/dinov2-small"
# How `bench` runs stock diffusers: whether each of its rows is compiled.
STOCK_MODES = {"eager": [False], "compiled": [True], "both": [False, True], "none": []}
MAX_PIXELS = 2048 * 2048
MAX_SIDE = 8192
MAX_GUIDANCE_SCALE = 100
SMALLEST_TILE = 256
MAX_BATCH_SIZE = 16
MAX_BATCH_COUNT = 10_000
MAX_STEPS = 500
MAX_SEED = 2**63 - 1
MAX_CALIBRATION_SIZE = 10_000
CHUNK_TOKENS = 75
MAX_CHUNKS = 16
CALIBRATION = (
    *(f"calibration_{part}" for part in ("prompts", "size", "steps", "images")),
    "calibrate_loras",
)
SPACINGS = ("leading", "trailing", "linspace")
PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")

_DPM = {"algorithm_type": "dpmsolver++", "solver_order": 2}
# Our name for a scheduler: diffusers' class, and what overrides the checkpoint's config.
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Euler": ("EulerDiscreteScheduler", {}),
    "EulerA": ("EulerAncestralDiscreteScheduler", {}),
    "DDIM": ("DDIMScheduler", {}),
    "DDPM": ("DDPMScheduler", {}),
    "PNDM": ("PNDMScheduler", {}),
    "LMSD": ("LMSDiscreteScheduler", {}),
    "UniPC": ("UniPCMultistepScheduler", {}),
    "LCM": ("LCMScheduler", {}),
    "TCD": ("TCDScheduler", {}),
    "DPM++2M": ("DPMSolverMultistepScheduler", _DPM | {"use_karras_sigmas": False}),
    "DPM++2M-Karras": ("DPMSolverMultistepScheduler", _DPM | {"use_karras_sigmas": True}),
}


def scheduler_name(text: str) -> str:
    """The key in SCHEDULERS that `text` spells, whatever its case, spaces and dashes."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower().replace("++", "pp")))

    for name in SCHEDULERS:
        if letters(name) == letters(str(text)):
            return name
    raise BytefusionError(f"Unknown scheduler {text!r}. Choose from {', '.join(SCHEDULERS)}.")


@dataclass(frozen=True, kw_only=True)
class BuildSettings:
    """Everything that decides the engines, but for the model and the image's shape."""

    model_config: Place | None = None
    prediction_type: str | None = None
    vae: Place | None = None
    loras: Loras | None = None
    calibrate_loras: bool = False
    refit: bool = False
    refiner: Place | None = None
    controlnet: Place | Sequence[Place] | None = None
    backend: str = "auto"
    device: str | None = None
    target: str | None = None
    optimization_level: int | None = None
    precision: str | None = None
    quant_level: float | None = None
    recipe: Place | None = None
    float_precision: str | None = None
    vae_precision: str | None = None
    mha_max_seq_len: int | None = None
    calibration_prompts: Place | Sequence[str] | None = None
    calibration_size: int | None = None
    calibration_steps: int | None = None
    calibration_images: Place | None = None
    statistics: Place | Sequence[Place] | None = None
    low_vram: bool = False
    vae_tile: int | None = None
    cache_dir: Place | None = None
    onnx_dir: Place | None = None
    engine_dir: Place | None = None

    def __post_init__(self) -> None:
        whole("--mha-max-seq-len", self.mha_max_seq_len, 0, MAX_PIXELS)
        whole("--optimization-level", self.optimization_level, 0, 5)
        whole("--calibration-size", self.calibration_size, 1, MAX_CALIBRATION_SIZE)
        whole("--calibration-steps", self.calibration_steps, 1, MAX_STEPS)
        for name in ("low_vram", "calibrate_loras", "refit"):
            if not isinstance(flag := getattr(self, name), bool):
                raise BytefusionError(f"{name} is True or False, not {flag!r}.")
        if self.vae_tile is not None and (self.vae_tile != 0 or self.vae_tile is False):
            _require_side("--vae-tile", self.vae_tile, SMALLEST_TILE, MAX_PIXELS // 8)
        if self.prediction_type not in (None, *PREDICTION_TYPES):
            raise BytefusionError(
                f"--prediction-type is one of {', '.join(PREDICTION_TYPES)}, "
                f"not {self.prediction_type!r}."
            )
        if self.precision is not None and str(self.precision).lower() not in tuple(Precision):
            raise BytefusionError(
                f"Unknown precision {self.precision!r}. Choose from {', '.join(Precision)}."
            )
        for option, value, allowed in (
            ("--float-precision", self.float_precision, FLOATS),
            ("--vae-precision", self.vae_precision, (*FLOATS, Precision.INT8)),
        ):
            if value is not None and str(value).lower() not in allowed:
                raise BytefusionError(f"{option} {value!r} is not one of {', '.join(allowed)}.")
        if self.edits:
            self._agree_with(self.edits)
        if self.quant_level is not None:
            if self.quant_level not in LEVELS:
                levels = ", ".join(map(str, LEVELS))
                raise BytefusionError(
                    f"--quant-level {self.quant_level!r} is not one of the numbers {levels}."
                )
            if self.level is None:
                raise BytefusionError("--quant-level needs a format: add --int8 or --fp8.")

    @cached_property
    def edits(self) -> RecipeFile | None:
        return None if self.recipe is None else read_recipe(expanded(self.recipe))

    @property
    def asked(self) -> Precision | None:
        if self.precision is None:
            return self.edits.precision if self.edits else None
        return Precision(self.precision.lower())

    @property
    def floats_asked(self) -> Precision | None:
        return Precision(self.float_precision.lower()) if self.float_precision else None

    @property
    def vae_asked(self) -> Precision | None:
        return Precision(self.vae_precision.lower()) if self.vae_precision else None

    @property
    def level(self) -> float | None:
        """The quantization level, or None for a float build."""
        if self.asked is None or not self.asked.quantized:
            return None
        return float(
            self.quant_level or (self.edits and self.edits.level) or DEFAULT_LEVEL[self.asked]
        )

    def warn_of_unused(self) -> None:
        if self.level is None:
            for option in self.list_calibration_options() + ["--statistics"] * bool(
                self.statistics
            ):
                fast = ", but on how --fast is fitted" * (option == "--calibration-prompts")
                log.warning("%s has no effect without --int8 or --fp8%s.", option, fast)
            if self.asked and self.floats_asked not in (None, self.asked):
                log.warning("--float-precision has no effect with --%s.", self.asked)
        if self.mha_max_seq_len is not None and self.level != 4 and not self.edits:
            log.warning("--mha-max-seq-len has no effect below --quant-level 4.")

    def _agree_with(self, edits: RecipeFile) -> None:
        if edits.precision not in (None, self.asked):
            raise BytefusionError(
                f"{edits.path} is for {edits.precision}, not {self.asked}. Leave one of them out."
            )
        if self.level is None and edits.precision is None:
            raise BytefusionError(
                f'--recipe needs a format: add --int8 or --fp8, or put `precision = "int8"` '
                f"in {edits.path}."
            )
        if edits.level not in (None, self.level):
            raise BytefusionError(
                f"{edits.path} has level {edits.level:g}, and --quant-level is {self.level:g}. "
                "Leave one of them out."
            )

    def list_calibration_options(self) -> list[str]:
        """Return the flags of the calibration options that are set."""
        used = (name for name in CALIBRATION if getattr(self, name) not in (None, False))
        return [f"--{name.replace('_', '-')}" for name in used]


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """One run's images."""

    height: int
    width: int
    steps: int
    guidance_scale: float
    scheduler: str | None = None
    timestep_spacing: str | None = None
    guidance_rescale: float = 0
    prompt_2: str | None = None
    negative_prompt: str | None = None
    negative_prompt_2: str | None = None
    input_image: Picture | None = None
    mask: Picture | None = None
    strength: float | None = None
    control_image: Picture | Sequence[Picture] | None = None
    controlnet_scale: float | Sequence[float] | None = None
    refiner_start: float | None = None
    seed: int = 0
    batch_size: int = 1
    batch_count: int = 1
    num_warmup_runs: int = 0
    fast: bool = False
    fast_calls: int | None = None
    chunks: int = field(default=1, metadata={"derived": True})  # that the longest prompt fills
    # The UNet reads guidance_scale as an input, in place of classifier-free guidance.
    has_guidance_embedding: bool = field(default=False, metadata={"derived": True})

    def __post_init__(self) -> None:
        for option, side in (("--height", self.height), ("--width", self.width)):
            _require_side(option, side, 8, MAX_SIDE)
        if self.height * self.width > MAX_PIXELS:
            raise BytefusionError(
                f"{self.width}x{self.height} is past the limit of {MAX_PIXELS:,} pixels "
                "(2048x2048). Choose a smaller size."
            )
        whole("--steps", self.steps, 1, MAX_STEPS)
        whole("--seed", self.seed, 0, MAX_SEED)
        whole("--batch-size", self.batch_size, 1, MAX_BATCH_SIZE)
        whole("--batch-count", self.batch_count, 1, MAX_BATCH_COUNT)
        whole("--num-warmup-runs", self.num_warmup_runs, 0, 100)
        if self.fast_calls is not None and self.steps < 3:
            raise BytefusionError(f"--fast-calls needs 3 steps or more, not {self.steps}.")
        whole("--fast-calls", self.fast_calls, 3, self.steps)
        if not isinstance(self.fast, bool):
            raise BytefusionError(f"fast is True or False, not {self.fast!r}. See fast_calls.")
        number("--guidance-scale", self.guidance_scale, 0, MAX_GUIDANCE_SCALE)
        for name in ("guidance_rescale", "strength", "refiner_start"):
            number(f"--{name.replace('_', '-')}", getattr(self, name), 0, 1)
        for scale in several(self.controlnet_scale):
            number("--controlnet-scale", scale, -10, 10)
        for name in ("prompt_2", "negative_prompt", "negative_prompt_2"):
            if not isinstance(getattr(self, name), str | None):
                raise BytefusionError(f"{name} must be one string; it serves every prompt.")
        for name in ("mask", "strength"):
            if getattr(self, name) is not None and self.input_image is None:
                raise BytefusionError(f"--{name} needs an --input-image.")
        if self.scheduler is not None:
            scheduler_name(self.scheduler)
        if self.timestep_spacing not in (None, *SPACINGS):
            raise BytefusionError(
                f"--timestep-spacing is one of {', '.join(SPACINGS)}, "
                f"not {self.timestep_spacing!r}."
            )

    def as_json(self) -> dict[str, Any]:
        """The options. A picture is its path, or a description if it has none."""
        options = {own.name: getattr(self, own.name) for own in fields(self) if not own.metadata}
        plain: dict[str, Any] = json.loads(json.dumps(options, default=str))
        return plain

    @property
    def share(self) -> float:
        """Of the steps that run. The defaults are diffusers'."""
        if self.strength is not None:
            return float(self.strength)
        return 1 if self.input_image is None else 0.3 if self.mask is None else 0.9999

    @property
    def guided(self) -> bool:
        """Whether the UNet also runs the negative prompt. As in diffusers, 1 or less is off."""
        return self.guidance_scale > 1 and not self.has_guidance_embedding


def given(kind: type[BuildSettings | ImageSettings], options: dict[str, Any]) -> dict[str, Any]:
    """The options that are not None. One that `kind` does not have is an error."""
    names = [own.name for own in fields(kind) if not own.metadata]
    if unknown := [name for name in options if name not in names]:
        place = "Pipeline.load" if kind is BuildSettings else "A pipeline's call"
        raise BytefusionError(f"{place} has no option {unknown[0]!r}. It takes {', '.join(names)}.")
    return {name: plain(value) for name, value in options.items() if value is not None}


def take_build_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of `options`, which leaves the image's."""
    names = {own.name for own in fields(BuildSettings)} & options.keys()
    return given(BuildSettings, {name: options.pop(name) for name in names})


def chunks_for(tokens: int | None) -> int:
    whole("--max-prompt-tokens", tokens, 1, MAX_CHUNKS * CHUNK_TOKENS)
    return -(-(tokens or 1) // CHUNK_TOKENS)


def _require_side(option: str, side: int, smallest: int, largest: int) -> None:
    whole(option, side, smallest, largest)
    if side % 8:
        below = side // 8 * 8
        raise BytefusionError(
            f"{option} {side} is not a multiple of 8. Use {below} or {below + 8}."
        )
