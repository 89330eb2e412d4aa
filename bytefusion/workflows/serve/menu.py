"""What the operator has declared, kept warm, and the check of each request against it."""

from __future__ import annotations

import copy
import itertools
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from bytefusion.errors import BytefusionError
from bytefusion.models.lora import lora_entries
from bytefusion.notices import collected, in_fields
from bytefusion.pictures import Size, read_upload
from bytefusion.pictures.masks import has_only_translucent_strokes
from bytefusion.pipelines.denoise import Batch
from bytefusion.pipelines.loaded import Shared
from bytefusion.pipelines.pipeline import OnStep, Pipeline, Result
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import CHUNK_TOKENS, MAX_STEPS, Loras, chunks_for
from bytefusion.values import size_from, whole
from bytefusion.workflows.serve.schema import FIELDS, MAX_IMAGES, MAX_UPLOAD_PIXELS, Asked, Edit

log = logging.getLogger(__name__)

USUAL_MAX_STEPS = 100
_STRETCH = 0.03  # that a picture may undergo to fit a size; SDXL's 1344x768 is 1.6% off 16:9


class Refusal(Exception):
    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.field, self.status = field, status


@dataclass(frozen=True)
class Order:
    """A request that can be drawn with the engines that are loaded."""

    pipe: Pipeline
    batch: Batch
    asked: Asked
    warnings: list[str]

    def draw(self, on_step: OnStep) -> Result:
        """One image at a time, so that none depends on how many were asked for."""
        first, texts = self.batch.seeds[0], [self.asked.prompt]
        each = [
            self.pipe.draw(replace(self.batch, seeds=[seed]), texts, on_step=on_step)
            for seed in range(first, first + self.asked.n)
        ]
        return sum(each[1:], each[0])


class Menu:
    """`defaults` are image options, for the requests that do not set them."""

    def __init__(
        self,
        stages: Stages,
        defaults: Mapping[str, Any],
        sizes: Sequence[str],
        named_loras: Mapping[str, Loras],
        max_prompt_tokens: int | None,
        max_steps: int | None,
        any_guidance: bool,
    ) -> None:
        usual = stages.checkpoint.image_settings(**defaults)
        whole("--max-steps", max_steps, usual.steps, MAX_STEPS)
        self.model, self._defaults, self._usual = stages.checkpoint.name, defaults, usual
        self._sizes = [*dict.fromkeys(map(size_from, sizes))] or [(usual.width, usual.height)]
        self._chunks = chunks_for(max_prompt_tokens)
        self._guided = [True, False] if any_guidance else [usual.guided]
        self._shared: Shared = {}
        self._planners: dict[str | None, Pipeline] = {None: Pipeline(stages)}
        stages.store.kept_variants += len(named_loras)
        for width, height in self._sizes:
            planned = self._planners[None].plan([""], **defaults, width=width, height=height)
        # --fast is fitted to one schedule, by whole runs that no request should pay for.
        fixed = planned.image.fast_calls is not None
        if not fixed:
            self._defaults = {**defaults, "fast": False, "fast_calls": None}
        elif max_steps not in (None, usual.steps):
            raise BytefusionError("With --fast, only --steps is served. Leave out --max-steps.")
        if planned.image.chunks > self._chunks:
            raise BytefusionError("--negative-prompt is longer than --max-prompt-tokens. Raise it.")
        most = max_steps or max(usual.steps, USUAL_MAX_STEPS)
        self._steps = range(usual.steps, usual.steps + 1) if fixed else range(1, most + 1)
        for name, loras in named_loras.items():
            own = copy.copy(stages)  # with the same back end, tokenizers and recipes
            own.set_loras([*lora_entries(stages.settings.loras), *lora_entries(loras)])
            self._planners[name] = Pipeline(own)
        self._pipes: dict[tuple[str | None, Size, int, bool], Pipeline] = {}
        self._test_batches: dict[Pipeline, Batch] = {}

    def as_json(self) -> dict[str, Any]:
        return {
            "sizes": [f"{width}x{height}" for width, height in self._sizes],
            "loras": [name for name in self._planners if name is not None],
            "max_prompt_tokens": self._chunks * CHUNK_TOKENS,
            "steps": [self._steps[0], self._steps[-1]],
            "guidance_scale": "any" if len(self._guided) > 1 else _SIDES[self._guided[0]],
            "max_images": MAX_IMAGES,
        }

    def __str__(self) -> str:
        own = self.as_json()
        return (
            f"model {self.model}; size {', '.join(own['sizes'])}; "
            f"lora {', '.join(own['loras']) or 'none'}; "
            f"prompts of up to {own['max_prompt_tokens']} tokens; "
            f"steps {' to '.join(map(str, dict.fromkeys(own['steps'])))}; "
            f"guidance_scale {own['guidance_scale']}; n up to {MAX_IMAGES}"
        )

    def warm(self) -> None:
        """All is loaded before anything is drawn, as a new engine can move the others' memory."""
        chunks = range(1, self._chunks + 1)
        for key in itertools.product(self._planners, self._sizes, chunks, self._guided):
            lora, (width, height), count, guided = key
            pipe = self._pipes[key] = Pipeline(self._planners[lora].stages, self._shared)
            scale = self._usual.guidance_scale if guided == self._usual.guided else 5.0 * guided
            grey = Image.new("RGB", (width, height), "grey")
            options = {**self._defaults, "guidance_scale": scale, "strength": 1}
            if len(self._steps) > 1 and "refiner" not in pipe.stages.components:
                options["steps"] = min(self._usual.steps, 3)
            with collected():
                batch = pipe.plan([""], **options, input_image=grey, width=width, height=height)
            self._test_batches[pipe] = replace(batch, image=replace(batch.image, chunks=count))
            pipe.prepare(self._test_batches[pipe].image)
        log.info("Warming up %d engines", len(self._shared))
        for pipe in self._test_batches:
            self.run_self_test(pipe)

    def run_self_test(self, pipeline: Pipeline) -> None:
        """Generate the warm-up image, which raises if one of the pipeline's engines is broken."""
        pipeline.draw(self._test_batches[pipeline], [""], on_step=lambda: None)

    def order(self, asked: Asked) -> Order:
        """It needs no engine, so it can run beside the drawing."""
        if asked.model not in (None, self.model):
            raise self._unserved("model", f"The model {asked.model!a:.60}")
        if asked.lora not in self._planners:
            raise self._unserved("lora", f"The LoRA {asked.lora!a:.60}")
        if asked.steps not in (None, *self._steps):
            raise self._unserved("steps", f"Drawing in {asked.steps} steps")
        if asked.stream:
            raise self._unserved("stream", "Streaming")
        if asked.output_format == "png" and asked.output_compression != 100:
            raise Refusal("output_compression is for jpeg and webp.", "output_compression")
        own = asked.model_dump(include={"steps", "guidance_scale", "negative_prompt"})
        options = {**self._defaults, **{k: v for k, v in own.items() if v is not None}}
        options["seed"] = secrets.randbelow(2**32) if asked.seed is None else asked.seed
        try:
            with collected() as warnings:
                if isinstance(asked, Edit):  # it makes fewer steps, so the usual share is called
                    fast = bool(options.get("fast") or options.get("fast_calls"))
                    options |= _pictures(asked) | {"fast": fast, "fast_calls": None}
                width, height = size = self._size(asked.size, options.get("input_image"))
                planner = self._planners[asked.lora]
                batch = planner.plan([asked.prompt], **options, width=width, height=height)
        except BytefusionError as error:
            raise Refusal(in_fields(error, FIELDS)) from error
        image = batch.image
        if image.chunks > self._chunks:
            longest = self._chunks * CHUNK_TOKENS
            raise self._unserved("prompt", f"A prompt or negative_prompt of over {longest} tokens")
        if image.guided not in self._guided:
            raise self._unserved("guidance_scale", f"A guidance_scale of {_SIDES[image.guided]}")
        pipe = self._pipes[asked.lora, size, image.chunks, image.guided]
        # Only the canvas is needed from here on, and the upload may be far larger.
        if image.input_image is not None:
            mask = None if image.mask is None else _PLACEHOLDER
            batch = replace(batch, image=replace(image, input_image=_PLACEHOLDER, mask=mask))
        return Order(pipe, batch, asked, [in_fields(text, FIELDS) for text in warnings])

    def _size(self, text: str, picture: Image.Image | None) -> Size:
        """With a picture, `auto` is the size of its proportions that is nearest to it."""
        sizes = self._sizes if text == "auto" else [size_from(text)]
        if sizes[0] not in self._sizes:
            raise self._unserved("size", f"The size {text.strip()}")
        if picture is None:
            return sizes[0]
        width, height = picture.size
        fitting = [(w, h) for w, h in sizes if abs(w * height / (h * width) - 1) <= _STRETCH]
        if not fitting:
            target = "another shape" if text == "auto" else text.strip()
            raise self._unserved("image", f"Stretching an image of {width}x{height} to {target}")
        return min(fitting, key=lambda size: abs(size[0] - width))

    def _unserved(self, field: str, what: str) -> Refusal:
        return Refusal(f"{what} is not served. This server has: {self}.", field)


_SIDES = {True: "over 1", False: "1 or less"}
_PLACEHOLDER = Image.new("L", (1, 1))


def _pictures(asked: Edit) -> dict[str, Any]:
    """As OpenAI has it, what is transparent in the mask, or else in the image, is repainted."""
    if len(files := asked.image + asked.listed) != 1:
        raise Refusal(f"An edit takes one file as its image, not {len(files)}.", "image")
    picture, mask = read_upload(files[0].file, "image", MAX_UPLOAD_PIXELS)
    if asked.mask is not None:
        opaque, holes = read_upload(asked.mask.file, "mask", MAX_UPLOAD_PIXELS)
        if holes and has_only_translucent_strokes(holes):
            raise Refusal(
                "mask has only translucent strokes, and an edit repaints what is transparent. "
                "Make the part to repaint transparent and the rest opaque, or white on black.",
                "mask",
            )
        mask = holes or opaque.convert("RGB")
    return {"input_image": picture, "mask": mask, "strength": asked.strength}
