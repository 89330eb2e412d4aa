"""From a checkpoint to engines. Each stage makes its artifact only if the cache lacks it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from bytefusion import __version__
from bytefusion.calibration.recipe import Recipe
from bytefusion.engines import parts
from bytefusion.engines.job import Job
from bytefusion.engines.protocol import Optimizing, Refitting
from bytefusion.errors import BytefusionError
from bytefusion.graphs.lowering import Lowering, exporter_version
from bytefusion.models.components import DENOISERS, Component, Engine, Shapes
from bytefusion.models.lora import reject_bundled_embeddings
from bytefusion.models.lora_keys import NETWORKS
from bytefusion.models.modules import skeleton
from bytefusion.models.stored import Stored
from bytefusion.models.tokens import Prompt
from bytefusion.notices import notices
from bytefusion.pipelines import tiles
from bytefusion.pipelines.measured import MeasuredModel
from bytefusion.pipelines.schedulers import legs_of
from bytefusion.pipelines.spans import Span, narrowest
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings, ImageSettings, Place
from bytefusion.store import Artifact, Json

log = logging.getLogger(__name__)


class Stages(MeasuredModel):
    """`building` and `running` say what the back end must be able to do on this machine.
    With `static`, dynamic engines in the cache are passed over.

    Where a method takes shapes, it speaks of the engine that serves them; a span names an engine.
    """

    def __init__(
        self,
        model: Place,
        settings: BuildSettings,
        building: bool = True,
        running: bool = True,
        static: bool = False,
    ) -> None:
        super().__init__(model, settings, building, running)
        self._takes_dynamic = building and not static
        self._spans: dict[tuple[str, Shapes, str | None], Span] = {}

    @property
    def is_shape_independent(self) -> bool:
        """Whether one engine of a component serves every shape."""
        return getattr(self.backend, "shape_independent", False)

    def needed(self, img2img: bool = False) -> list[str]:
        """The components that draw an image, from a picture if `img2img`."""
        encodes = img2img or self.checkpoint.inpaints
        return [name for name in self.components if encodes or name != "vae_encoder"]

    def shapes(self, name: str, image: ImageSettings) -> Shapes:
        """Only denoisers are batched; the others take one chunk, image or tile at a time."""
        whole = self._whole(name, image)
        return self.tile_of(whole) if self.components[name].folder == "vae" else whole

    def tile_of(self, whole: Shapes) -> Shapes:
        """As much of an image as the VAE takes at once."""
        side = self.tile_side
        return tiles.tile_of(whole, side and side // self.checkpoint.pixels_per_latent)

    @cached_property
    def tile_side(self) -> int | None:
        """An image with more pixels than a square of this side is decoded in tiles."""
        if self.settings.vae_tile is not None:
            return self.settings.vae_tile or None
        name, device = "vae_decoder", self.backend.device
        elsewhere = self.settings.target and device.type == "cpu"
        if elsewhere or not (memory := tiles.device_memory(device)):
            return None
        # On a CPU, the FP32 reference has no larger memory to fall back on.
        floats = Precision.FP32 if device.type == "cpu" else self.floats(name)
        return tiles.largest_tile(self.components[name], floats, memory)

    def tiled(self, image: ImageSettings) -> bool:
        return self.shapes("vae_decoder", image) != self._whole("vae_decoder", image)

    def spans(
        self, low: ImageSettings, usual: ImageSettings, high: ImageSettings, img2img: bool = False
    ) -> dict[str, Span]:
        """For each component, the one engine that draws every image from `low` to `high`."""
        # Between an image that is decoded whole and one that is not, either side can be long.
        shapes = self.shapes if self.tiled(low) else self._whole
        return {
            name: Span.around(
                *(self.shapes(name, i) for i in (usual, low, high)), shapes(name, high)
            )
            for name in self.needed(img2img)
        }

    def span(self, name: str, shapes: Shapes | Span) -> Span:
        """That of the narrowest engine built for these shapes, else of a static one to build."""
        if isinstance(shapes, Span):
            return shapes
        if (key := (name, shapes, self.variant(name))) not in self._spans:
            self._spans[key] = self._find_span(name, shapes)
        return self._spans[key]

    def refittable(self, name: str) -> bool:
        """Whether its engine is built without the LoRAs, and takes them once it is loaded."""
        return self.settings.refit and name in NETWORKS

    def scheduler(self, image: ImageSettings) -> Any:
        whole = replace(image, input_image=None, mask=None, strength=None)
        return legs_of(self.checkpoint, whole)[0].scheduler

    def require_drawable(
        self, prompts: Sequence[str], image: ImageSettings
    ) -> tuple[list[Prompt], Prompt]:
        """The prompts' tokens and the negative one's. Warns of what will have no effect."""
        tokens = [self.tokenizers(prompt, image.prompt_2) for prompt in prompts]
        against = image.negative_prompt, image.negative_prompt_2
        negative = self.tokenizers.negative(*against)
        texts = [*prompts, *filter(None, (image.prompt_2, *against))]
        reject_bundled_embeddings(self.checkpoint, texts)
        self.tokenizers.warn_of_unknown_words(texts)
        if not image.guided and (any(against) or image.guidance_rescale):
            what = "The negative prompt" if any(against) else "--guidance-rescale"
            if image.has_guidance_embedding:
                notices.warning("%s has no effect on a UNet with a guidance embedding.", what)
            else:
                notices.warning("%s has no effect at a guidance scale of 1 or less.", what)
        return tokens, negative if image.guided else {}

    def recipe(self, name: str, shapes: Shapes | Span) -> Recipe | None:
        if not self.precision(name).quantized:
            return None
        lowering = self._lowering(name)
        recipe = self._decoder_recipe if name == "vae_decoder" else self.recipe_of(name)
        if lowering.float_convolutions:
            recipe = self._exclude_convolutions(name, recipe, lowering.float_convolutions)
        if name == "vae_decoder":
            return recipe
        if lowering.float_attention:
            return recipe.without_attention(lowering.float_attention)
        return self.span(name, shapes).ruled(recipe, self.settings.mha_max_seq_len)

    def onnx(self, name: str, shapes: Shapes | Span, plain: bool = False) -> Artifact:
        """`shapes` matter only to the attention rule. The file is dynamic in all of them."""
        lowering, recipe = self._lowering(name), self.recipe(name, shapes)
        component = self._component(name, plain)
        precision = recipe.precision if recipe else lowering.floats
        stem = f"{component.stem}-{precision}"

        def make(folder: Path) -> Json:
            from bytefusion.graphs.export import export

            verb = "Merging the LoRAs into %s" if component.part.loras else "Exporting %s to ONNX"
            message = f"{verb} in {self.precision(name).name}"
            if precision is not self.precision(name):
                message += f" ({self.backend_name} converts the {precision.name} graph)"
            log.info(message, component.label)
            with self.making("export", f"Could not export {component.label}", component.folder):
                base = recipe and self.store.find("onnx", stem, self.graph_key(name, shapes, True))
                export(component, lowering, recipe, folder, base.folder if base else None)
            return {"precision": precision}

        return self._obtain("onnx", stem, self.graph_key(name, shapes, plain), make, name, plain)

    def engine(self, name: str, shapes: Shapes | Span) -> Artifact:
        label, precision = self.components[name].label, self.precision(name)
        span, plain = self.span(name, shapes), self.refittable(name)
        if isinstance(shapes, Span):  # it may be narrower than those chosen so far
            self._spans = {key: known for key, known in self._spans.items() if key[0] != name}

        def make(folder: Path) -> Json:
            failure = f"{self.backend_name} could not build {label}"
            with self.making("build", failure, self.components[name].folder):
                job = self._job(name, span.usual, announce=True, span=span, plain=plain)
                kernels = parts.build(self.backend, self._lowering(name), job, folder)
            counts = kernels and asdict(kernels)
            return {"precision": precision, "kernels": counts, "span": span.as_json()}

        key = self._engine_key(name, span)
        built = self._obtain("engines", self._stem(name), key, make, name, plain)
        if plain and self.variant(name):
            self.onnx(name, span)  # which it is refitted from
        return built

    def unet_bytes(self, shapes: Shapes) -> int:
        """The size of its engine or, where a back end makes none, of its weights."""
        if compiled := self.engine("unet", shapes).bytes:
            return compiled
        if self.precision("unet").quantized:
            return self.onnx("unet", shapes).bytes
        parameters = skeleton(self.components["unet"])[0].num_parameters()
        return int(parameters) * self.floats("unet").dtype.itemsize

    def load(self, name: str, shapes: Shapes, engine: Artifact) -> Engine:
        failure = f"{self.backend_name} could not load {self.components[name].label}"
        with self._reading("load", failure, self.components[name].folder):
            job = self._loading_job(name, shapes, engine)
            return parts.load(self.backend, self._lowering(name), job, engine.folder)

    def refit(self, name: str, shapes: Shapes, built: Artifact, engine: Engine) -> None:
        """Give the present LoRAs to a refittable engine that was loaded from `built`."""
        assert isinstance(self.backend, Refitting)
        failure = f"{self.backend_name} could not refit {self.components[name].label}"
        with self._reading("refit", failure, self.components[name].folder):
            job = self._loading_job(name, shapes, built)
            parts.refit(self.backend, self._lowering(name), job, engine)

    def jobs(self, name: str, shapes: Shapes) -> list[Job]:
        return parts.jobs(self._lowering(name), self._job(name, shapes))

    def _obtain(
        self, kind: str, stem: str, key: Json, make: Callable[[Path], Json], name: str, plain: bool
    ) -> Artifact:
        """Each set of LoRAs costs a whole copy of the weights, so only the last few are kept."""
        if plain or not (variant := self.variant(name)):
            return self.store.obtain(kind, stem, key, make)
        original = self.digest(self.components[name].folder, plain=True)
        marks = {"original": original, "variant": variant}
        artifact = self.store.obtain(kind, stem, key, lambda folder: {**make(folder), **marks})
        self.store.trim(kind, stem, original)
        return artifact

    def _exclude_convolutions(self, name: str, recipe: Recipe, reason: str) -> Recipe:
        """Return `recipe` with every convolution in float, and `reason` recorded for each."""
        component = self.components[name]
        weight_shapes = Stored(component.part).shapes
        linears = {
            layer: scales
            for layer, scales in recipe.layers.items()
            if len(weight_shapes[f"{layer}.weight"]) == 2
        }
        # A ControlNet without attention has no linears to quantize, and runs beside an 8-bit UNet.
        if not linears and component.kind != "controlnet":
            fix = "Leave out --vae-precision" if name == "vae_decoder" else "Raise --quant-level"
            raise BytefusionError(
                f"{component.label} would have no {recipe.precision.name} layer: {reason}. {fix}."
            )
        excluded = {layer: reason for layer in recipe.layers if layer not in linears}
        return replace(recipe, layers=linears, float_layers={**recipe.float_layers, **excluded})

    def _component(self, name: str, plain: bool) -> Component:
        component = self.fitted(name)
        return replace(component, checkpoint=self._plain) if plain else component

    def _whole(self, name: str, image: ImageSettings) -> Shapes:
        kind, scale = self.components[name].kind, self.checkpoint.pixels_per_latent
        if kind.startswith("text_encoder"):
            return Shapes()
        size = Shapes(1, image.height // scale, image.width // scale)
        if kind not in DENOISERS:
            return size
        batch = image.batch_size * (2 if image.guided else 1)
        return replace(size, batch=batch, tokens=image.chunks * self.tokenizers.length)

    def _find_span(self, name: str, shapes: Shapes) -> Span:
        def built(span: Span) -> bool:
            return self.store.holds("engines", self._stem(name), self._engine_key(name, span))

        made = self.store.details("engines", self._stem(name)) if self._takes_dynamic else []
        static, dynamic = Span.only(shapes), [*filter(built, filter(None, map(Span.of, made)))]
        if not dynamic:
            return static
        label, scale = self.components[name].label, self.checkpoint.pixels_per_latent
        if (span := narrowest(shapes, dynamic, built)) is None:
            log.info(
                "%s needs %s, and its dynamic engines cover only %s. So it gets a static one; "
                "`bytefusion build` takes wider ranges.",
                label,
                static.describe(scale),
                "; ".join(other.describe(scale) for other in dynamic),
            )
        elif span.dynamic:
            covered = span.describe(scale)
            log.info(
                "Using %s's dynamic engine for %s. A static one can be faster.", label, covered
            )
        return span or static

    def _stem(self, name: str) -> str:
        return f"{self.components[name].stem}-{self.precision(name)}-{self.backend_name}"

    def _engine_key(self, name: str, span: Span, plain: bool = False) -> Json:
        return {
            "graph": self.graph_key(name, span, plain or self.refittable(name)),
            "refittable": self.refittable(name),
            "floats": self.floats(name),
            "optimization_level": self._get_optimization_level(name),
            "shapes": None if self.is_shape_independent else span.as_json() or asdict(span.usual),
            "backend": {"name": self.backend_name, **self.backend.identity()},
            "bytefusion": __version__,
        }

    def _get_optimization_level(self, name: str) -> int | None:
        if not isinstance(self.backend, Optimizing):
            return None
        if self.settings.optimization_level is not None:
            return self.settings.optimization_level
        return self.backend.get_default_optimization_level(self.precision(name))

    def _lowering(self, name: str) -> Lowering:
        lowering = self.backend.lowering(self.floats(name), self.precision(name))
        wide = self.refittable(name) and lowering.floats is Precision.FP32
        return replace(lowering, wide_weights=True) if wide else lowering

    def graph_key(self, name: str, shapes: Shapes | Span, plain: bool = False) -> Json:
        if name == "vae_decoder":  # nothing else goes into its recipe, so its engines can move
            scales = self.precision(name).quantized and __version__
        else:
            scales = recipe.digest() if (recipe := self.recipe(name, shapes)) else False
        return {
            "weights": self.digest(self.components[name].folder, plain),
            "inputs": list(self.components[name].inputs),
            "exporter": exporter_version(),
            "lowering": asdict(self._lowering(name)),
            "recipe": scales,
            "stream_divisor": self.fitted(name).stream_divisor,
        }

    def _loading_job(self, name: str, shapes: Shapes, engine: Artifact) -> Job:
        return self._job(name, shapes, span=Span.of(engine.details) or Span.only(shapes))

    def _job(
        self,
        name: str,
        shapes: Shapes,
        announce: bool = False,
        span: Span | None = None,
        plain: bool = False,
    ) -> Job:
        component, span = self._component(name, plain), span or self.span(name, shapes)

        @cache
        def onnx() -> Path:
            path = self.onnx(name, span, plain).path
            if announce:
                log.info("Building %s for %s", component.label, self.backend_name)
            return path

        def plain_engine() -> Path | None:
            found = self.store.find("engines", self._stem(name), self._engine_key(name, span, True))
            return found.folder if found else None

        return Job(
            component,
            shapes,
            self.floats(name),
            onnx,
            self.store.root / "scratch",
            recipe=partial(self.recipe, name, span),
            span=(span.low, span.high) if span.dynamic else None,
            refittable=self.refittable(name),
            plain=plain_engine,
            optimization_level=self._get_optimization_level(name),
        )
