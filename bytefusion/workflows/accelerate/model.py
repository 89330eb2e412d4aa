"""A diffusers pipeline as a model that `Stages` can open."""

from __future__ import annotations

import json
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from bytefusion.errors import BytefusionError
from bytefusion.models.components import components_of
from bytefusion.models.files import CARD, read_json
from bytefusion.models.part import Part
from bytefusion.pipelines.schedulers import NOISE_LEVELS
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from bytefusion.store import Json
from bytefusion.workflows.accelerate.copies import CONFIG, WEIGHTS, config_of

_CLASSES = {
    "text_encoder": CLIPTextModel,
    "text_encoder_2": CLIPTextModelWithProjection,
    "unet": UNet2DConditionModel,
    "vae": AutoencoderKL,
}
_NOISE = (*NOISE_LEVELS, "num_train_timesteps", "trained_betas", "prediction_type")
_REFINER = {"unet": "refiner", "text_encoder_2": "refiner_text_encoder"}
_REFINER_FOLDERS = {part: f"refiner/{own}" for own, part in _REFINER.items()}


def is_refiner(pipe: Any) -> bool:
    """Its UNet reads the second text encoder alone."""
    encoder = getattr(pipe, "text_encoder_2", None)
    width = pipe.unet.config.cross_attention_dim
    return encoder is not None and width == encoder.config.hidden_size


def require_sdxl(pipe: Any) -> None:
    config = getattr(getattr(pipe, "unet", None), "config", None)
    conditioned = getattr(config, "addition_embed_type", None) == "text_time"
    if not (conditioned and hasattr(pipe, "text_encoder_2")):
        raise BytefusionError(
            f"This {type(pipe).__name__} is not an SDXL pipeline. accelerate takes diffusers' "
            "StableDiffusionXLPipeline, and its img2img, inpainting and ControlNet kin."
        )


def modules_of(pipe: Any) -> dict[str, Any]:
    """By the names of a checkpoint's parts."""
    found = {name: (getattr(pipe, name, None), kind) for name, kind in _CLASSES.items()}
    if (control := getattr(pipe, "controlnet", None)) is not None:
        for index, net in enumerate(getattr(control, "nets", [control]), 1):
            found["controlnet" + f"_{index}" * (index > 1)] = net, ControlNetModel
    renamed, modules = _REFINER if is_refiner(pipe) else {}, {}
    for name, (module, kind) in found.items():
        if module is not None:
            if type(module) is not kind:
                compiled = " Leave out torch.compile." * hasattr(module, "_orig_mod")
                raise BytefusionError(
                    f"pipe.{name} is a {type(module).__name__}, and the engines can stand in "
                    f"only for a {kind.__name__}.{compiled}"
                )
            modules[renamed.get(name, name)] = module
    return modules


@dataclass(frozen=True)
class Model:
    """All but the weights. Only calibration and the reference check read these files."""

    name: str
    files: Mapping[str, Json]

    @classmethod
    def of(cls, pipe: Any, refiner: Any) -> Model:
        files = _files(pipe, "tokenizer", "tokenizer_2")
        if pipe.name_or_path and (card := Path(pipe.name_or_path, CARD)).is_file():
            files[CARD] = read_json(card)
        if refiner is not None:
            files |= {f"refiner/{n}": own for n, own in _files(refiner, "tokenizer_2").items()}
        return cls(type(pipe).__name__, files)

    def open(
        self, settings: BuildSettings, plain: Mapping[str, Path], current: Mapping[str, Path]
    ) -> Stages:
        """Both give a copy of each module. As with any LoRA, `plain` is what is calibrated."""
        temporary = tempfile.mkdtemp(prefix="bytefusion-")
        try:
            root = Path(temporary, self.name)
            self._lay_out(root, plain)
            nets = [root / name for name in plain if name.startswith("controlnet")]
            refiner = root / "refiner" if "refiner" in plain else None
            stages = Stages(root, replace(settings, controlnet=nets or None, refiner=refiner))
        except BaseException:
            shutil.rmtree(temporary)
            raise
        weakref.finalize(stages, shutil.rmtree, temporary, ignore_errors=True)
        changed = {
            name: Part(read_json(folder / CONFIG), (folder / CONFIG, folder / WEIGHTS))
            for name, folder in current.items()
            if folder != plain[name]
        }
        stages.checkpoint = replace(stages.checkpoint, parts={**stages.checkpoint.parts, **changed})
        stages.components = components_of(stages.checkpoint)
        return stages

    def _lay_out(self, root: Path, copies: Mapping[str, Path]) -> None:
        for name, content in self.files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(json.dumps(content, sort_keys=True))
        for name, copy in copies.items():
            (folder := root / _REFINER_FOLDERS.get(name, name)).mkdir()
            for file in (CONFIG, WEIGHTS):
                try:
                    (folder / file).symlink_to(copy / file)
                except OSError:  # Windows lets few users make one
                    (folder / file).hardlink_to(copy / file)


def _schedule(config: Json) -> Json:
    """Only the noise levels, so that a choice of sampler costs no calibration."""
    kind = config["_class_name"]
    turbo = kind.startswith("EulerAncestral") and config.get("timestep_spacing") == "trailing"
    if turbo or kind.startswith("EDM"):
        return config
    own = {key: config[key] for key in _NOISE if config.get(key)}
    return own | {"_class_name": "EulerDiscreteScheduler"}


def _files(pipe: Any, *tokenizers: str) -> dict[str, Json]:
    zeros = "force_zeros_for_empty_prompt"
    files: dict[str, Json] = {
        "model_index.json": {zeros: pipe.config.get(zeros, True)}
        | ({"text_encoder": [None, None]} if is_refiner(pipe) else {}),
        "scheduler/scheduler_config.json": _schedule(config_of(pipe.scheduler)),
    }
    for name in tokenizers:
        tokenizer = getattr(pipe, name)
        whole = json.loads(tokenizer.backend_tokenizer.to_str())
        # These two are left over from its last call.
        files[f"{name}/tokenizer.json"] = whole | {"padding": None, "truncation": None}
        files[f"{name}/tokenizer_config.json"] = dict(tokenizer.special_tokens_map)
    return files
