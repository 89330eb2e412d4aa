"""Runs the denoising loop under calibration's observer, saving as it goes."""

from __future__ import annotations

import gc
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bytefusion.calibration.effort import FIRST_SEED, Effort, is_large
from bytefusion.calibration.sensitivity import measure_gains
from bytefusion.calibration.statistics import Statistics
from bytefusion.engines.devices import cpu_floats
from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.models.components import DENOISERS, components_of, decoder_inputs
from bytefusion.models.modules import TorchModule
from bytefusion.models.tokens import Tokenizers, chunks_of
from bytefusion.pipelines.canvas import trial_canvas
from bytefusion.pipelines.denoise import Batch, Denoising
from bytefusion.pipelines.schedulers import legs_of
from bytefusion.pipelines.text import Embeddings
from bytefusion.precision import Precision
from bytefusion.progress import progress_bar
from bytefusion.settings import MAX_STEPS, ImageSettings
from bytefusion.store import Json

log = logging.getLogger(__name__)

EARLIEST_HAND_OFF = 0.5
Modules = dict[str, TorchModule]


def cast_for(checkpoint: Checkpoint, name: str) -> tuple[Checkpoint, str]:
    """The base model with only what the denoiser `name` adds to it, and its name there."""
    parts = {n: p for n, p in checkpoint.parts.items() if not n.startswith(("control", "refiner"))}
    if name.startswith("controlnet"):
        name, parts["controlnet"] = "controlnet", checkpoint.parts[name]
    elif name == "refiner":
        parts |= {n: part for n, part in checkpoint.parts.items() if n.startswith(name)}
    return replace(checkpoint, parts=parts), name


class Calibration:
    """Of one denoiser, in a checkpoint from `cast_for`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        tokenizers: Tokenizers,
        effort: Effort,
        device: torch.device,
        low_vram: bool,
    ) -> None:
        self._checkpoint, self._name, self._effort, self._device = checkpoint, name, effort, device
        self._components, self._large = components_of(checkpoint), is_large(checkpoint)
        self._streamed = self._large and (low_vram or device.type == "cpu")
        self._prompts = [tokenizers(prompt) for prompt in effort.prompts]
        self._negative = tokenizers.negative()
        readers = {"text_encoder", "text_encoder_2", "vae_encoder" * checkpoint.inpaints}
        self._encoders = self._modules(readers, torch.float32, self._large)

    def statistics(self, source: Json, progress_file: Path) -> Statistics:
        """Goes on from the runs that `progress_file` holds, if it exists."""
        seen = self._observe(source, progress_file)
        gc.collect()  # the observed UNet, before the next is loaded
        return seen.with_gains(self._probe())

    def _observe(self, source: Json, progress_file: Path) -> Statistics:
        from bytefusion.calibration.observe import Observer  # ModelOpt takes seconds to import

        effort, dtype, gpu = self._effort, torch.float32, self._device.type == "cuda"
        if self._large and (gpu or Precision.BF16 in cpu_floats()):
            dtype = torch.float16 if gpu else torch.bfloat16
        engines = self._modules(DENOISERS, dtype, self._streamed)
        observer = Observer(engines[self._name].module, self._components[self._name].label, source)

        statistics, total = None, len(self._prompts)
        with suppress(BytefusionError):  # absent or damaged: start over
            statistics = Statistics.load(progress_file)
            log.info("Resuming calibration after %d of %d prompts", statistics.runs, total)
        done = statistics.runs if statistics else 0
        image = self._image(effort.side, effort.steps)
        calls = self._calls(image)
        with progress_bar("Calibrating", total * calls, done * calls) as bar:
            for seeds in self._batches(done, total):
                seen = observer.watch(partial(self._run, engines, seeds, image, bar), seeds)
                statistics = statistics.merged(seen) if statistics else seen
                statistics.save(progress_file)
        assert statistics is not None
        return statistics

    def _probe(self) -> dict[str, Tensor]:
        effort, batches = self._effort, []
        # Gradients need FP32's range. Checkpointing keeps each block's weights out of memory.
        engines = self._modules((*DENOISERS, "vae_decoder"), torch.float32, self._large)
        for engine in engines.values() if self._large else ():
            engine.module.enable_gradient_checkpointing()
        image, model = (
            self._image(effort.probe_side, effort.probe_steps),
            engines[self._name].module,
        )

        def pictures(seeds: range) -> Tensor:
            latents, decode = self._run(engines, seeds, image, bar), engines["vae_decoder"]
            return decode(decoder_inputs(decode.component, latents))["image"]

        # Going back through the steps takes about twice as long as they did.
        with progress_bar("Measuring sensitivity", 3 * effort.probes * self._calls(image)) as bar:
            for seeds in self._batches(0, effort.probes):
                batches.append(measure_gains(model, partial(pictures, seeds), seeds.start))
        return {name: torch.stack([gains[name] for gains in batches]).sum(0) for name in batches[0]}

    def _run(self, engines: Modules, seeds: range, image: ImageSettings, bar: Any) -> Tensor:
        """The finished latents."""

        def on_the_way_back(_gradient: Tensor) -> None:
            bar.update(2 * len(seeds))

        prompts = [self._prompts[seed - FIRST_SEED] for seed in seeds]
        image = replace(image, chunks=chunks_of(*prompts))
        canvas = trial_canvas(self._checkpoint, image, seeds, self._effort.images)
        batch = Batch(image, prompts, self._negative, seeds, canvas)
        legs = legs_of(self._checkpoint, image, spread=True)
        run = Denoising(self._components, engines | self._encoders, Embeddings(), batch, legs)
        for latents, _ in run:
            bar.update(len(seeds))
            if latents.requires_grad:
                latents.register_hook(on_the_way_back)  # type: ignore[no-untyped-call]
        return run.latents

    def _modules(self, kinds: Collection[str], dtype: torch.dtype, streamed: bool) -> Modules:
        return {
            name: TorchModule(component, dtype, self._device, streamed)
            for name, component in self._components.items()
            if component.kind in kinds
        }

    def _image(self, side: int, steps: int) -> ImageSettings:
        """A refiner takes over halfway, so that its statistics hold for any later hand-off."""
        refined = self._name == "refiner"
        return self._checkpoint.image_settings(
            height=side,
            width=side,
            guidance_scale=self._effort.guidance_scale,
            steps=min(2 * steps, MAX_STEPS) if refined else steps,
            refiner_start=EARLIEST_HAND_OFF if refined else None,
        )

    def _calls(self, image: ImageSettings) -> int:
        return sum(len(leg.steps) for leg in legs_of(self._checkpoint, image, spread=True))

    def _batches(self, start: int, stop: int) -> list[range]:
        seeds, size = range(FIRST_SEED + start, FIRST_SEED + stop), self._effort.batch_size
        return [seeds[first : first + size] for first in range(0, len(seeds), size)]
