"""Sample inputs for each component, and the outputs that stock PyTorch gives for them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, replace
from itertools import cycle, islice
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import nn

from bytefusion.calibration import pictures
from bytefusion.calibration.effort import PROMPTS
from bytefusion.calibration.prompts import fingerprint, read_prompts
from bytefusion.engines.devices import CPU
from bytefusion.engines.reference import require_finite
from bytefusion.graphs.lowering import exporter_version
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import (
    CONTROL,
    RESIDUAL,
    Component,
    Shapes,
    Tensors,
    size_features,
    time_features,
)
from bytefusion.models.modules import TorchModule
from bytefusion.models.tokens import ENCODERS
from bytefusion.pipelines import vae
from bytefusion.pipelines.schedulers import spread_scheduler
from bytefusion.pipelines.stages import Stages
from bytefusion.pipelines.text import joined
from bytefusion.precision import Precision
from bytefusion.store import Json

log = logging.getLogger(__name__)

REFERENCE_FILE = "reference.safetensors"
SAMPLE_VERSION = 3  # raise it with any change to the sample inputs
_LATENT_PIXELS_PER_CALL = 3 * 128 * 128  # a guided 1024 px image's rows; this bounds the memory

ModulePatch = Callable[[nn.Module], AbstractContextManager[None]]


def reference_of(stages: Stages, name: str, shapes: Shapes, row_count: int = 1) -> Tensors:
    """Return `row_count` different samples and their FP32 outputs. `shapes.batch` is not used.

    A denoiser's last row repeats the row before it with another `encoder_hidden_states`.
    """
    component = stages.components[name]

    def make(directory: Path) -> None:
        log.info("Computing the reference output of %s", component.label)
        with stages.making("reference", f"PyTorch failed on {component.label}", component.folder):
            inputs = _create_inputs(stages, name, replace(shapes, batch=row_count))
            outputs = run_in_fp32(component, inputs, shapes, stages.backend.device)
        require_finite(component, Precision.FP32, outputs)
        tensors = {key: value.cpu().contiguous() for key, value in (inputs | outputs).items()}
        (directory / REFERENCE_FILE).write_bytes(save(tensors))

    key = get_reference_key(stages, name, shapes, row_count)
    directory = stages.store.obtain("references", component.stem, key, make).folder
    return {key: value.clone() for key, value in load_file(directory / REFERENCE_FILE).items()}


def get_reference_key(stages: Stages, name: str, shapes: Shapes, row_count: int) -> Json:
    component = stages.components[name]
    key = {
        "weights": stages.digest(component.folder),
        "inputs": list(component.inputs),
        "shapes": asdict(replace(shapes, batch=row_count)),
        "exporter": exporter_version(),
        "sample_version": SAMPLE_VERSION,
    }
    if component.folder != "vae":
        key["prompts"] = [fingerprint(prompt) for prompt in _select_prompts(stages, row_count)]
    if name in stages.denoisers:  # its inputs are made with these
        key["sample"] = [stages.digest(part) for part in (*_get_encoders(name), "scheduler")]
        key["zero_prompts"] = _count_zero_prompts(stages, name, row_count)
    return key


def run_in_fp32(
    component: Component,
    inputs: Tensors,
    shapes: Shapes,
    device: torch.device,
    patch_module: ModulePatch = lambda _module: nullcontext(),
) -> Tensors:
    """Return the stock module's outputs on the CPU. It is loaded once for all rows of `inputs`."""
    row_count = len(inputs[next(iter(component.inputs))])

    def run(run_device: torch.device, rows_per_call: int) -> Tensors:
        module = TorchModule(component, torch.float32, run_device, streamed=True)
        results = []
        with patch_module(module.module):
            for first_row in range(0, row_count, rows_per_call):
                rows = slice(first_row, first_row + rows_per_call)
                outputs = module({name: inputs[name][rows] for name in component.inputs})
                results.append({name: value.cpu() for name, value in outputs.items()})
        return {name: torch.cat([result[name] for result in results]) for name in component.outputs}

    rows_per_call = max(_LATENT_PIXELS_PER_CALL // (shapes.height * shapes.width), 1)
    if device.type == "cuda":
        for attempted_rows in dict.fromkeys([rows_per_call, 1]):
            with suppress(torch.OutOfMemoryError):
                return run(device, attempted_rows)
        log.info("In FP32 it does not fit on %s, so this once it runs on the CPU", device)
    return run(CPU, rows_per_call)


def _select_prompts(stages: Stages, count: int) -> list[str]:
    """Calibration prompts come first, as a quantized engine is most accurate on those."""
    prompts = dict.fromkeys([*stages.effort.prompts[:count], *read_prompts(PROMPTS)])
    return list(islice(cycle(prompts), count))


def _count_zero_prompts(stages: Stages, name: str, row_count: int) -> int:
    """With guidance and no negative prompt, the first half of a batch has zeros as its prompt."""
    batch_size = row_count - 1
    unet_name = "refiner" if name == "refiner" else "unet"
    if batch_size % 2 or unet_name not in stages.checkpoint.zero_negatives:
        return 0
    return batch_size // 2


def _create_inputs(stages: Stages, name: str, shapes: Shapes) -> Tensors:
    """Return inputs like a real run's, as a quantized engine is only right within their range."""
    component = stages.components[name]
    rows = range(shapes.batch)
    if "input_ids" in component.inputs:
        prompts = _select_prompts(stages, shapes.batch)
        token_ids = [stages.tokenizers(prompt)[name].chunk(0) for prompt in prompts]
        return {"input_ids": torch.tensor(token_ids, dtype=torch.int32)}
    if name == "vae_decoder":
        latents = vae.sample_latents(
            stages.components["vae_encoder"], shapes, stages.backend.device
        )
        return {"latents": torch.cat([latents.roll(row, -1) for row in rows])}
    if name == "vae_encoder":
        height, width = component.shape("image", shapes)[2:]
        images = [pictures.sized(pictures.dead_leaves, height, width, 14 + row) for row in rows]
        return {"image": torch.cat(images)}
    return _create_denoiser_inputs(stages, name, shapes)


def _create_denoiser_inputs(stages: Stages, name: str, shapes: Shapes) -> Tensors:
    component = stages.components[name]
    rows = range(shapes.batch)
    height = shapes.height * stages.checkpoint.pixels_per_latent
    width = shapes.width * stages.checkpoint.pixels_per_latent
    generator = torch.Generator().manual_seed(0)

    def create_noise(input_name: str) -> torch.Tensor:
        return torch.randn(component.shape(input_name, shapes), generator=generator)

    encoders = _get_encoders(name)
    inputs = joined(*(reference_of(stages, encoder, Shapes(), len(rows)) for encoder in encoders))
    zero_prompt_count = _count_zero_prompts(stages, name, len(rows))
    for input_name, value in inputs.items():
        prompt_rows = value[: len(rows) - zero_prompt_count]
        inputs[input_name] = torch.cat([torch.zeros_like(value[:zero_prompt_count]), prompt_rows])
    prompt_states = inputs.pop(PROMPT)
    inputs["sample"] = create_noise("sample")
    inputs["sample"][:, 4:5] = 1  # an inpainting UNet's mask
    timesteps = spread_scheduler(stages.checkpoint.configs["scheduler"], 6).timesteps
    step_indices = (-2, -3) if name == "refiner" else (1, 0)
    row_timesteps = timesteps[[step_indices[row % 2] for row in rows]]
    inputs["time_features"] = time_features(component, row_timesteps)
    inputs["size_features"] = size_features(component, height, width).repeat(len(rows), 1)
    if CONTROL in component.inputs:
        hints = [pictures.sized(pictures.hint, height, width, row) for row in rows]
        inputs[CONTROL] = torch.cat(hints)
    for input_name in component.inputs:
        if input_name.startswith(RESIDUAL):
            inputs[input_name] = 0.1 * create_noise(input_name)
    if len(rows) > 1:
        for value in inputs.values():
            value[-1] = value[-2]
    inputs[PROMPT] = prompt_states.repeat(1, shapes.tokens // prompt_states.shape[1], 1)
    return inputs


def _get_encoders(denoiser: str) -> tuple[str, ...]:
    return ENCODERS.get(denoiser, ENCODERS["unet"])
