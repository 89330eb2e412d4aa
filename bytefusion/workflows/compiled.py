"""Sets what a configuration asks of each layer beside what its engine compiled to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bytefusion.calibration.levels import INT8_FUSED_TOKENS
from bytefusion.calibration.recipe import SENSITIVE, Recipe
from bytefusion.engines.kernels import products_by_module
from bytefusion.engines.protocol import Kernel, Unavailable, Work
from bytefusion.errors import BytefusionError, blaming
from bytefusion.models.components import Shapes
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.reports.layers import Attention, Compiled, Layer
from bytefusion.settings import ImageSettings
from bytefusion.values import several
from bytefusion.workflows.census import Census, Load, take_census
from bytefusion.workflows.configurations import name_of

SHAPE_OPTIONS = ("height", "width", "batch_size", "guidance_scale")
WIDEST_FUSED_HEAD = 256


def take_shape_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in SHAPE_OPTIONS if name in options}


def components_named(stages: Stages, components: str | Sequence[str]) -> list[str]:
    names, known = several(components), list(stages.components)
    if wrong := [name for name in names if name not in known]:
        raise BytefusionError(f"--component is one of {', '.join(known)}, not {wrong[0]!r}.")
    return [name for name in known if name in names]


def title_of(stages: Stages) -> str:
    return name_of(stages.settings, stages.precision("unet"))


def conditions(stages: Stages, image: ImageSettings) -> str:
    place = stages.settings.target or stages.backend.device
    return (
        f"{stages.checkpoint.name} at {image.width}x{image.height} with a UNet batch of "
        f"{stages.shapes('unet', image).batch}, on {stages.backend_name} ({place})"
    )


def require_describing(stages: Stages) -> None:
    if not getattr(stages.backend, "describes", False):
        raise BytefusionError(
            f"The {stages.backend_name} back end cannot list its kernels. Choose another with "
            "--backend, or time whole modules with `bytefusion bench`."
        )


@contextmanager
def asking(stages: Stages, verb: str, name: str) -> Iterator[None]:
    failure = f"{stages.backend_name} cannot {verb} {stages.components[name].label}'s kernels"
    try:
        with blaming(failure):
            yield
    except Unavailable as error:
        raise BytefusionError(f"{failure}: {error}.") from error


def compiled(stages: Stages, name: str, shapes: Shapes) -> tuple[Compiled, Census]:
    folder, component = stages.engine(name, shapes).folder, stages.components[name]
    with asking(stages, "list", name):
        listings = [stages.backend.describe(job, folder) for job in stages.jobs(name, shapes)]
    kernels = [kernel for listing in listings for kernel in listing.kernels]
    census, found = take_census(component, shapes), products_by_module(kernels)
    recipe = stages.recipe(name, shapes)
    layers = [
        _layer(stages, stages.floats(name), recipe, module, load, found.get(module, []))
        for module, load in census.layers.items()
    ]
    own = Compiled(
        name,
        component.label,
        stages.precision(name),
        layers,
        dict(Counter(kernel.work.value for kernel in kernels)),
        sum(listing.weight_bytes for listing in listings),
        max(listing.scratch_bytes for listing in listings),
    )
    return own, census


def _layer(
    stages: Stages,
    floats: Precision,
    recipe: Recipe | None,
    name: str,
    load: Load,
    kernels: Sequence[Kernel],
) -> Layer:
    asked, reasons = floats, []
    if recipe and (name in recipe.layers or name in recipe.attentions):
        asked = recipe.precision
    elif recipe:
        why = recipe.float_layers.get(name, "float at every level")
        reasons.append("too sensitive to quantize" if why == SENSITIVE else why)
    # A layer is only as good as its worst kernel.
    got = next(
        (k.precision for k in kernels if k.precision is not asked), asked if kernels else None
    )
    fused = bool(kernels) and all(kernel.work is Work.ATTENTION for kernel in kernels)
    attention = Attention(*load.lengths, fused) if load.lengths else None
    if got is not asked:
        reasons.append(_why_different(stages, asked, got))
    if reference := any(kernel.reference for kernel in kernels):
        reasons.append("no optimized kernel takes it, so it has a reference one")
    if kernels and attention and not fused:
        reasons.append(f"not fused: {_why_not_fused(attention, asked, got)}")
    code = " + ".join(dict.fromkeys(k.implementation or k.operator for k in kernels))
    reason = "; ".join(reasons)
    return Layer(name, load.kind, load.products, asked, got, code, reference, reason, attention)


def _why_different(stages: Stages, asked: Precision, got: Precision | None) -> str:
    if got is None:
        return "the back end does not say which kernel computes it, or in what"
    if asked not in stages.backend.native():
        return f"{stages.backend_name} has no {asked.name} kernels for this device"
    if asked.quantized:
        return "its Q/DQ was not fused into it, so it reads dequantized values"
    return f"{stages.backend_name} prefers {got.name} for it"


def _why_not_fused(attention: Attention, asked: Precision, got: Precision | None) -> str:
    if attention.head_size > WIDEST_FUSED_HEAD:
        return f"heads of {attention.head_size} are too wide"
    if asked is got is Precision.INT8 and attention.tokens > INT8_FUSED_TOKENS:
        return f"{attention.tokens} tokens is past INT8's limit of {INT8_FUSED_TOKENS}"
    return f"the back end has no fused {asked.name} kernel for it"
