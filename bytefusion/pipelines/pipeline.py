"""Draws images: from text, from a picture, or within a mask."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from bytefusion.engines.reference import require_finite
from bytefusion.errors import BytefusionError, blaming
from bytefusion.models.components import Engine, Shapes, decoder_inputs
from bytefusion.models.tokens import ENCODERS, chunks_of
from bytefusion.notices import notices
from bytefusion.pipelines import tiles
from bytefusion.pipelines.calibrate import EARLIEST_HAND_OFF
from bytefusion.pipelines.canvas import canvas_of
from bytefusion.pipelines.denoise import Batch, Denoising
from bytefusion.pipelines.fast import Shortcut
from bytefusion.pipelines.fast_plan import Shortcuts, usable_fast
from bytefusion.pipelines.loaded import SWAPPING, Loaded, Shared
from bytefusion.pipelines.measured import release_memory
from bytefusion.pipelines.parameters import parameters
from bytefusion.pipelines.schedulers import legs_of
from bytefusion.pipelines.stages import Stages
from bytefusion.pipelines.text import Embeddings
from bytefusion.pipelines.timing import Stopwatch
from bytefusion.progress import progress_bar
from bytefusion.reports import png
from bytefusion.reports.latency import OTHER, Latency, ModuleTime
from bytefusion.settings import BuildSettings, ImageSettings, Loras, Place, given
from bytefusion.store import Artifact

Sizes = int | str | Sequence[int] | None
OnStep = Callable[[], object]


@dataclass(frozen=True)
class Result:
    """`prompts` and `seeds` have an entry for each image."""

    images: list[Image.Image]
    prompts: list[str]
    seeds: list[int]
    latency: Latency

    def __add__(self, other: Result) -> Result:
        return Result(*(getattr(self, part) + getattr(other, part) for part in vars(self)))


class Pipeline:
    """SDXL on one back end. Engines are built or loaded at the first call with each shape."""

    def __init__(self, stages: Stages, shared: Shared | None = None) -> None:
        self.stages, self.embeddings = stages, Embeddings()
        self.drawn: ImageSettings | None = None  # those of the last batch
        self._loaded, self._shortcuts = Loaded(stages, shared), Shortcuts()
        self._busy = threading.RLock()  # engines have one set of buffers

    @classmethod
    def load(cls, model: Place = "xl-1.0", **options: Any) -> Pipeline:
        """`options` are the fields of BuildSettings, such as `backend` and `precision`."""
        settings = BuildSettings(**given(BuildSettings, options))
        settings.warn_of_unused()
        stages = Stages(model, settings)
        stages.warn_of_emulation()
        return cls(stages)

    def build(
        self,
        *,
        height: Sizes = None,
        width: Sizes = None,
        batch_size: Sizes = None,
        guidance_scale: float | None = None,
        max_prompt_tokens: int | None = None,
        img2img: bool = False,
    ) -> dict[str, Artifact]:
        """Build engines ahead of the calls: dynamic ones, if given lists or ranges."""
        images = self.stages.checkpoint.image_range(
            height=height,
            width=width,
            batch_size=batch_size,
            guidance_scale=guidance_scale,
            max_prompt_tokens=max_prompt_tokens,
        )
        with self._busy:
            self._loaded = Loaded(self.stages)  # makes room, and lets the next call choose afresh
            release_memory()
            spans = self.stages.spans(*images, img2img)
            self.stages.recipe("unet", spans["unet"])  # first, as bad statistics end the run
            return {name: self.stages.engine(name, span) for name, span in spans.items()}

    def set_loras(self, loras: Loras | None) -> None:
        """These take the place of all earlier ones. Each is a path, or a path and a weight."""
        with self._busy:
            self.stages.set_loras(loras)
            self._loaded.refresh()
            self.embeddings, self._shortcuts = Embeddings(), Shortcuts()

    def __call__(self, prompt: str | Sequence[str], **options: Any) -> Result:
        """`options` are the fields of ImageSettings, such as `steps` and `seed`."""
        return reduce(Result.__add__, self.batches(prompt, **options))

    def batches(self, prompt: str | Sequence[str], **options: Any) -> Iterator[Result]:
        """Yields each batch as it is finished. Image `i` of the run uses `seed + i`."""
        if not isinstance(prompt, str | list | tuple) or (not prompt and prompt != ""):
            raise BytefusionError(f"Give a prompt or a list of prompts, not {prompt!r:.60}.")
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        whole = self.plan(prompts, **options)
        seed, warm_ups = whole.seeds[0], whole.image.num_warmup_runs
        for text, own in zip(prompts, whole.prompts, strict=True):
            image = replace(whole.image, chunks=chunks_of(own, whole.negative))
            for _ in range(image.batch_count):
                seeds = range(seed, seed + image.batch_size)
                batch = replace(whole, image=image, prompts=[own] * len(seeds), seeds=seeds)
                yield self.draw(batch, [text] * len(seeds), warm_ups)
                seed, warm_ups = seeds.stop, 0

    def plan(self, prompts: Sequence[str], **options: Any) -> Batch:
        """Refuses all that can be refused, before minutes of building. It needs no engine."""
        stages, image = self.stages, self.stages.checkpoint.image_settings(**options)
        tokens, negative = stages.require_drawable(prompts, image)
        image, canvas = usable_fast(stages, image), canvas_of(stages.checkpoint, image)
        if stages.tiled(image):
            self._warn_of_tiles(image)
        refined = "refiner" in stages.components
        if refined and image.share and not legs_of(stages.checkpoint, image)[0].steps:
            notices.warning(
                "Only the refiner runs, so the base model, LoRAs, ControlNets and --prompt-2 have "
                "no effect. Raise --strength or --refiner-start."
            )
        early = image.refiner_start is not None and image.refiner_start < EARLIEST_HAND_OFF
        if early and stages.settings.level:
            notices.warning(
                "The refiner is calibrated from --refiner-start %g on, and loses more before that.",
                EARLIEST_HAND_OFF,
            )
        image = replace(image, chunks=chunks_of(*tokens, negative))
        return Batch(image, tokens, negative, range(image.seed, image.seed + len(tokens)), canvas)

    def prepare(self, image: ImageSettings) -> dict[str, Shapes]:
        """Build and load the engines that these images need."""
        names = self.stages.needed(image.input_image is not None)
        shapes = {name: self.stages.shapes(name, image) for name in names}
        with self._busy:
            self._loaded.prepare(shapes)
        return shapes

    def draw(
        self, batch: Batch, texts: Sequence[str], warm_ups: int = 0, on_step: OnStep | None = None
    ) -> Result:
        """One batch from `plan`. `on_step` takes the progress bar's place, and may raise."""
        stages, image, seeds = self.stages, batch.image, list(batch.seeds)

        def engines(watch: Stopwatch | None = None) -> dict[str, Engine]:
            own = self._loaded.engines(watch)
            halves = {name for name in shapes if stages.components[name].folder == "vae"}
            return own | {n: tiles.tiled(stages.components[n], own[n], shapes[n]) for n in halves}

        with self._busy, blaming("Drawing failed"):
            shapes = self.prepare(image)
            shortcut = self._shortcuts(stages, engines(), image)
            for _ in range(warm_ups):
                with stages.clock.stage("warm-up"):
                    self._draw(engines(), batch, shortcut, on_step)
                self.embeddings = Embeddings()  # so that the encoders are timed too
            watch = Stopwatch(stages.backend.device)
            with watch.span("pipeline"):
                pictures = self._draw(engines(watch), batch, shortcut, on_step)
            self.drawn, latency = image, latency_of(stages, watch, list(shapes), len(seeds))
            for picture, text, seed in zip(pictures, texts, seeds, strict=True):
                png.attach(picture, parameters(stages, text, image, seed))
        return Result(pictures, list(texts), seeds, latency)

    def _warn_of_tiles(self, image: ImageSettings) -> None:
        side = self.stages.tile_side
        if self.stages.settings.vae_tile:
            notices.info("Decoding in tiles of %d px, which changes the image slightly", side)
        else:
            notices.warning(
                "%dx%d is too large to decode whole in %s's memory, so it is decoded in tiles of "
                "%d px, which changes it slightly. --vae-tile 0 decodes it whole all the same.",
                *(image.width, image.height, self.stages.backend.device, side),
            )

    def _draw(
        self,
        engines: Mapping[str, Engine],
        batch: Batch,
        shortcut: Shortcut | None,
        on_step: OnStep | None,
    ) -> list[Image.Image]:
        legs = legs_of(self.stages.checkpoint, batch.image)
        run = Denoising(self.stages.components, engines, self.embeddings, batch, legs, shortcut)
        for unet, text in run.texts.items():
            self._require_finite(ENCODERS[unet][-1], {"pooled": text["text_embeds"]})
        if "vae_encoder" in engines:
            self._require_finite("vae_encoder", {"latents": run.latents})
        with ExitStack() as stack:
            total, steps = sum(len(leg.steps) for leg in legs), iter(run)
            on_step = on_step or stack.enter_context(progress_bar("Denoising", total)).update
            for leg in legs:
                for _ in leg.steps:
                    next(steps)
                    on_step()
                self._require_finite(leg.unet, {"latents": run.latents})
        return [self._decode(engines["vae_decoder"], one[None]) for one in run.latents]

    def _decode(self, engine: Engine, latents: Tensor) -> Image.Image:
        decoded = engine(decoder_inputs(self.stages.components["vae_decoder"], latents))["image"]
        self._require_finite("vae_decoder", {"image": decoded})
        pixels = (decoded[0] * 0.5 + 0.5).clamp_(0, 1).mul_(255).round_()
        return Image.fromarray(pixels.to(torch.uint8).permute(1, 2, 0).contiguous().cpu().numpy())

    def _require_finite(self, name: str, outputs: Mapping[str, Tensor]) -> None:
        require_finite(self.stages.components[name], self.stages.precision(name), outputs)


def latency_of(stages: Stages, watch: Stopwatch, names: Sequence[str], images: int) -> Latency:
    """`watch` has timed the engines of `names` within one span called `pipeline`."""
    rows = []
    for name in names:
        calls, label = watch.milliseconds(name), stages.components[name].label
        rows.append(ModuleTime(label, stages.label(name), len(calls), sum(calls)))
    drawing = watch.milliseconds("pipeline")[0] - sum(watch.milliseconds(SWAPPING))
    modules = (*rows, ModuleTime(OTHER, "FP32", 1, drawing - sum(row.ms for row in rows)))
    device = str(stages.backend.device)
    return Latency(stages.backend_name, device, images, modules, stages.clock.take())
