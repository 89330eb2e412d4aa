"""The denoising loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bytefusion.models.components import (
    CONTROL,
    Component,
    Engine,
    Tensors,
    add_guidance_embedding,
    embed_guidance_scale,
    size_features,
    time_features,
)
from bytefusion.models.tokens import Prompt
from bytefusion.pipelines.canvas import Canvas
from bytefusion.pipelines.fast import Forecast, Shortcut
from bytefusion.pipelines.schedulers import Leg, stepper
from bytefusion.pipelines.start import Start, start_of
from bytefusion.pipelines.text import Embeddings
from bytefusion.settings import ImageSettings

Predictor = Callable[[int, Tensor], Tensor]  # from a step's index and the model's input
Steps = Iterator[tuple[Tensor, Tensor]]  # each step's latents and prediction


@dataclass(frozen=True)
class Batch:
    """Images that are denoised together. There is a prompt for each seed."""

    image: ImageSettings
    prompts: Sequence[Prompt]
    negative: Prompt
    seeds: Sequence[int]
    canvas: Canvas


class Denoising:
    """Encodes the prompts and the pictures. Iterating over it then makes the steps."""

    def __init__(
        self,
        components: Mapping[str, Component],
        engines: Mapping[str, Engine],
        embeddings: Embeddings,
        batch: Batch,
        legs: Sequence[Leg],
        shortcut: Shortcut | None = None,
    ) -> None:
        self._components, self._engines, self._batch = components, engines, batch
        self._legs, self._shortcut = legs, shortcut
        image, negative = batch.image, batch.negative if batch.image.guided else None
        self.texts = {
            leg.unet: embeddings.conditioning(
                engines, leg.unet, batch.prompts, negative, image.chunks
            )
            for leg in legs
        }
        self._device = self.texts["unet"]["text_embeds"].device
        self._generators = [torch.Generator("cpu").manual_seed(seed) for seed in batch.seeds]
        encoder = components["vae_encoder"], engines.get("vae_encoder")
        self._start = start_of(
            *encoder, batch.canvas, image, legs[0], self._generators, self._device
        )
        self.latents = self._start.latents  # so far

    def __iter__(self) -> Steps:
        for leg in self._legs:
            shortcut = self._shortcut if leg.unet == "unet" else None
            start = Start(self.latents, kept=self._start.kept)
            steps = solve(leg, self._predictor(leg), start, self._generators, shortcut)
            for latents, prediction in steps:
                self.latents = latents
                yield latents, prediction

    def _predictor(self, leg: Leg) -> Predictor:
        image, unet = self._batch.image, self._components[leg.unet]
        count, halves = len(self.latents), (True, False) if image.guided else (False,)

        def rows(values: Tensor) -> Tensor:
            every = values.to(self._device).expand(count, *values.shape[1:])
            return torch.cat([every] * len(halves))

        sizes = torch.cat([size_features(unet, image.height, image.width, h) for h in halves])
        fixed = self.texts[leg.unet] | {
            "size_features": sizes.repeat_interleave(count, 0).to(self._device)
        }
        times = time_features(unet, leg.scheduler.timesteps).to(self._device)
        unet_times = times  # a ControlNet does not read an LCM's guidance embedding
        if (embedding := embed_guidance_scale(unet, image.guidance_scale)) is not None:
            unet_times = add_guidance_embedding(unet, times, embedding)
        known, controls = None, []
        if leg.unet == "unet":
            known = None if self._start.known is None else rows(self._start.known)
            pairs = zip(unet.checkpoint.controlnets, self._batch.canvas.controls, strict=True)
            controls = [(self._engines[n], rows(hint), scale) for n, (hint, scale) in pairs]

        def predict(index: int, sample: Tensor) -> Tensor:
            sample = rows(sample)
            time = times[index].expand(len(sample), -1)
            inputs = fixed | {"sample": sample, "time_features": time}
            inputs |= _residuals(controls, inputs)
            if embedding is not None:
                inputs["time_features"] = unet_times[index].expand(len(sample), -1)
            if known is not None:
                inputs["sample"] = torch.cat([sample, known], 1)
            prediction = self._engines[leg.unet](inputs)["prediction"]
            return _guided(prediction, image) if image.guided else prediction

        return predict


def solve(
    leg: Leg,
    predict: Predictor,
    start: Start,
    generators: list[torch.Generator],
    shortcut: Shortcut | None = None,
) -> Steps:
    scheduler, step = leg.scheduler, stepper(leg.scheduler, generators)
    forecast = Forecast(shortcut) if shortcut else None
    latents = own = start.latents
    for made, index in enumerate(leg.steps):
        timestep = scheduler.timesteps[index]
        sample = scheduler.scale_model_input(latents, timestep)
        if forecast and made not in forecast.calls:
            prediction = forecast.guess(made)
        else:
            prediction = predict(index, sample)
            if forecast:
                forecast.record(made, prediction)
        latents = own = start.restored(step(prediction, timestep, own), scheduler, index)
        if forecast:
            latents = start.restored(forecast.corrected(made, own), scheduler, index)
        yield latents, prediction


def _residuals(controls: Sequence[tuple[Engine, Tensor, float]], inputs: Tensors) -> Tensors:
    total: Tensors = {}
    for engine, hint, scale in controls:
        for name, value in engine(inputs | {CONTROL: hint}).items():
            if name in total:
                total[name] = total[name].add(value, alpha=scale)
            else:
                total[name] = value if scale == 1 else value * scale
    return total


def _guided(prediction: Tensor, image: ImageSettings) -> Tensor:
    negative, positive = prediction.chunk(2)
    guided = negative + image.guidance_scale * (positive - negative)
    if not image.guidance_rescale:
        return guided
    # Lin et al., 2023: guidance inflates the prediction, which overexposes the image.
    own, wanted = (x.std((1, 2, 3), keepdim=True) for x in (guided, positive))
    return guided.lerp(guided * (wanted / own), image.guidance_rescale)
