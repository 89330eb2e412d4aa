"""Which files of a diffusers folder are needed, whether it is on disk or on the Hub."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.models.stored import COMPILED_ADVICE, COMPILED_FORMATS

CARD = "bytefusion.json"
MODEL_FOLDERS = ("text_encoder", "text_encoder_2", "unet", "vae")
TOKENIZER_FOLDERS = ("tokenizer", "tokenizer_2")
PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
INDEX = "model_index.json"
CONFIG = "config.json"
SCHEDULE = "scheduler/scheduler_config.json"
_TOKENIZER_EXTRAS = ("special_tokens_map.json", "added_tokens.json")
_MODELOPT_FILES = ("modelopt_state.pth", "hf_quant_config.json")
_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_)?model(\.fp16)?(-\d+-of-(\d+))?(\.fp16)?\.safetensors"
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BytefusionError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise BytefusionError(f"Cannot read {path}: it must hold a JSON object.")
    return content


def create_quantized_error(source: object, evidence: str) -> BytefusionError:
    return BytefusionError(
        f"{source} is already quantized ({evidence}). "
        "Use the float weights that it was made from, and add --int8 or --fp8."
    )


def listing(root: Path) -> set[str]:
    paths = (path for pattern in ("*", "*/*") for path in root.glob(pattern))
    return {path.relative_to(root).as_posix() for path in paths if path.is_file()}


def pipeline_files(
    model: str,
    files: Collection[str],
    prefer_fp16: bool,
    networks: Sequence[str] = MODEL_FOLDERS,
    weighted: Sequence[str] = MODEL_FOLDERS,
) -> list[str]:
    """The part of `files` that we read, or an error that says what `model` lacks."""
    if weighted:
        _reject_compiled(model, files)
    needed = [INDEX, *(f"{folder}/{CONFIG}" for folder in networks), SCHEDULE]
    tokenizers = [
        f for f in TOKENIZER_FOLDERS if f.replace("tokenizer", "text_encoder") in networks
    ]
    for folder in tokenizers:
        whole = f"{folder}/tokenizer.json" in files
        names = ["tokenizer.json"] if whole else ["vocab.json", "merges.txt"]
        needed += [f"{folder}/{name}" for name in (*names, "tokenizer_config.json")]
    if missing := [name for name in needed if name not in files]:
        raise BytefusionError(
            f"{model} is not a whole SDXL model in diffusers' format: it has no {missing[0]}."
        )
    for folder in weighted:
        # The VAE is small, and is rescaled before any rounding, so it keeps its full weights.
        needed += _weight_files(model, files, f"{folder}/", prefer_fp16 and folder != "vae")
    extras = [f"{folder}/{name}" for folder in tokenizers for name in _TOKENIZER_EXTRAS]
    return needed + [name for name in (CARD, *extras) if name in files]


def network_files(
    model: str, files: Collection[str], prefer_fp16: bool, prefix: str = ""
) -> list[str]:
    """One network's config, and then its weights."""
    _reject_compiled(model, files)
    if prefix + CONFIG not in files:
        raise BytefusionError(
            f"{model} has no {prefix}{CONFIG}, so it is not a folder in diffusers' format. "
            "If it holds a .safetensors file, give that file."
        )
    return [prefix + CONFIG, *_weight_files(model, files, prefix, prefer_fp16)]


def vae_files(model: str, files: Collection[str], _prefer_fp16: bool) -> list[str]:
    """Of a VAE's own folder, or of a whole pipeline's."""
    return network_files(model, files, False, "vae/" if f"vae/{CONFIG}" in files else "")


def _reject_compiled(model: str, files: Collection[str]) -> None:
    """Reject an export. Published repositories also hold ONNX files, beside their weights."""
    suffixes = {name: Path(name).suffix.lower() for name in sorted(files)}
    if ".safetensors" in suffixes.values():
        return
    for name, suffix in suffixes.items():
        if suffix in COMPILED_FORMATS:
            raise BytefusionError(
                f"{model} is an exported model: {name} is {COMPILED_FORMATS[suffix]}, which is "
                f"not read. {COMPILED_ADVICE}"
            )


def _weight_files(model: str, files: Collection[str], prefix: str, prefer_fp16: bool) -> list[str]:
    names = sorted(file.removeprefix(prefix) for file in files if file.startswith(prefix))
    for name in _MODELOPT_FILES:
        if name in names:
            raise create_quantized_error(model, f"it has ModelOpt's {prefix}{name}")
    sets: dict[tuple[bool, int], list[str]] = {}  # by (less preferred, number of shards)
    for match in filter(None, map(_WEIGHTS.fullmatch, names)):
        fp16 = bool(match[1] or match[4])
        sets.setdefault((fp16 != prefer_fp16, int(match[3] or 1)), []).append(prefix + match[0])
    for (_, shards), found in sorted(sets.items()):
        if len(found) == shards:
            return found
    owner = prefix.removesuffix("/") or "the network"
    if sets:
        raise BytefusionError(f"{model} lacks some shards of {owner}'s weights. Copy it again.")
    if other := [name for name in names if name.lower().endswith(".safetensors")]:
        raise BytefusionError(
            f"{model} has {prefix}{other[0]}, which is not a name that diffusers gives weights. "
            "Rename it, or give the file itself."
        )
    if any(name.lower().endswith(PICKLES) for name in names):
        raise BytefusionError(
            f"{model} has only pickled weights for {owner}. A pickle can run code, so it is never "
            "opened. If you trust it, load it with diffusers and call save_pretrained()."
        )
    raise BytefusionError(f"{model} has no .safetensors weights for {owner}.")
