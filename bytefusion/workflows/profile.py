"""Times each kernel of one or two configurations, and maps the times back to modules."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import torch

from bytefusion.engines.protocol import PRODUCTS, Call, Kernel, Unavailable, Work
from bytefusion.errors import BytefusionError, blaming
from bytefusion.models.components import Component, Shapes, Tensors
from bytefusion.pipelines.checks import calls_are_slow
from bytefusion.pipelines.stages import Stages
from bytefusion.pipelines.timing import Stopwatch
from bytefusion.progress import counted, progress_bar
from bytefusion.reports.layers import ATTENTION, Finding
from bytefusion.reports.profile import (
    OTHER,
    QUANTIZE,
    REFORMAT,
    KernelTime,
    Profile,
    SideBySide,
    Timing,
)
from bytefusion.settings import Place
from bytefusion.values import whole
from bytefusion.workflows.census import Census
from bytefusion.workflows.commands import Commands
from bytefusion.workflows.compiled import (
    asking,
    compiled,
    components_named,
    conditions,
    require_describing,
    take_shape_options,
    title_of,
)
from bytefusion.workflows.configurations import (
    configuration,
    float_beside,
    listed,
    on_one_back_end,
    take_shared_options,
)
from bytefusion.workflows.verdict import faults_as_timed

log = logging.getLogger(__name__)

MAX_CALLS = 50


def profile(
    model: Place = "xl-1.0",
    configs: Place | Sequence[Place] = ("int8",),
    *,
    components: str | Sequence[str] | None = None,
    calls: int | None = None,
    **options: Any,
) -> Profile:
    """`configs` are one or two of compare's. An 8-bit one alone is set beside its float.

    `options` are those of Pipeline.load, and the size, batch_size and guidance_scale.
    """
    whole("--calls", calls, 1, MAX_CALLS)
    shape, build = take_shape_options(options), take_shared_options(options)
    if options:
        raise BytefusionError(f"profile has no option {min(options)!r}.")
    if build.get("target"):
        raise BytefusionError("profile runs the engines, so it takes no --target. `inspect` does.")
    if len(specs := listed(configs)) > 2:
        raise BytefusionError(
            f"profile takes two configurations, not {len(specs)}. Leave some out."
        )
    sides = on_one_back_end(model, [configuration(spec, build)[1] for spec in specs])
    if len(sides) == 1 and sides[0].settings.level:
        sides.insert(0, Stages(model, float_beside(sides[0])))
    first = sides[0]
    if len(sides) == 2 and title_of(first) == title_of(sides[1]):
        raise BytefusionError(f"{title_of(first)} is given twice. Leave one out.")
    require_describing(first)
    if not components:
        components = [
            n for n in first.needed() if n == "unet" or any(s.precision(n).quantized for s in sides)
        ]
    names, image = components_named(first, components), first.checkpoint.image_settings(**shape)
    calls = calls or (3 if calls_are_slow(first) else 15)

    for stages in sides:  # first, so that no build falls between two timings
        for name in names:
            stages.engine(name, stages.shapes(name, image))
    found, findings = {}, list[Finding]()
    for name in names:
        log.info("Timing %s", first.components[name].label)
        timed = time_layers(sides, name, first.shapes(name, image), calls)
        found[name] = SideBySide([timing for timing, _ in timed])
        floats = next((own for own, _ in timed if not own.compiled.precision.quantized), None)
        for stages, (timing, census) in zip(sides, timed, strict=True):
            against = floats if timing.compiled.precision.quantized else None
            findings += faults_as_timed(timing, against, census, Commands(model, stages, shape))
    title = f"{conditions(first, image)}, over {calls} call{'s' * (calls > 1)}"
    return Profile(title, first.backend_name, found, findings)


def time_layers(
    sides: Sequence[Stages], name: str, shapes: Shapes, calls: int
) -> list[tuple[Timing, Census]]:
    described = [compiled(stages, name, shapes) for stages in sides]
    # A CPU's speed drifts, so its engines take turns. A GPU may not have room for both.
    turns = [sides] if sides[0].backend.device.type == "cpu" else [[side] for side in sides]
    whole_calls = [times for turn in turns for times in _whole_calls(turn, name, shapes, calls)]
    timings = []
    for stages, (own, census), times in zip(sides, described, whole_calls, strict=True):
        gc.collect()  # the engines that were timed last
        job, folder = stages.jobs(name, shapes)[0], stages.engine(name, shapes).folder
        with asking(stages, "time", name):
            inputs = _noise(job.component, shapes, stages.backend.device)
            timed = stages.backend.time_kernels(job, folder, inputs, calls)
            kernels = list(_kernel_times(timed, census))[::-1]
            if not any(kernel.ms for kernel in kernels):
                raise Unavailable("its profiler gave no times")
        load_ms, first_ms, *calls_ms = times
        title = title_of(stages)
        if own.precision is not stages.precision("unet"):
            title += f" ({own.precision.name} here)"
        if stages.span(name, shapes).dynamic:
            title += ", dynamic"
        timings.append((Timing(title, own, kernels, calls_ms, first_ms, load_ms), census))
    return timings


def _whole_calls(
    sides: Sequence[Stages], name: str, shapes: Shapes, calls: int
) -> list[list[float]]:
    """For each side, the milliseconds of loading, of the first call and of `calls` more."""
    component, device = sides[0].components[name], sides[0].backend.device
    inputs, watches, engines = _noise(component, shapes, device), [], []
    for stages in sides:
        built = stages.engine(name, shapes)
        watches.append(watch := Stopwatch(device))
        with watch.span(name):
            engines.append(watch.timed(name, stages.load(name, shapes, built)))
    turns = engines * (1 + calls)
    with blaming(f"{component.label} failed"), progress_bar("Timing calls", len(turns)) as bar:
        for engine in counted(turns, bar):
            engine(inputs)
    return [watch.milliseconds(name) for watch in watches]


def _noise(component: Component, shapes: Shapes, device: torch.device) -> Tensors:
    """No kernel's time depends on its values, so these need no run of the whole pipeline."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.rand(component.shape(name, shapes), generator=generator).to(
            device, component.dtype(name)
        )
        for name in component.inputs
    }


def _kernel_times(calls: Sequence[Call], census: Census) -> Iterator[KernelTime]:
    """From last to first, as a kernel that names no module goes with the next that does."""
    modules = list(census.layers)[-1:]
    for samples in reversed(list(zip(*calls, strict=True))):
        kernel = samples[0][0]
        named = list(dict.fromkeys(filter(None, (_known(m, census) for m in kernel.modules))))
        modules = named or modules
        multiplies = kernel.work in PRODUCTS and named and all(m in census.layers for m in named)
        weights = {m: census.layers[m].products if multiplies else 1 for m in modules}
        whole_weight = sum(weights.values())
        yield KernelTime(
            kernel.name,
            census.layers[named[0]].kind if multiplies else _kind(kernel, named, census),
            kernel.operator,
            kernel.implementation,
            kernel.reference,
            {module: weight / whole_weight for module, weight in weights.items()},
            median(ms for _, ms in samples),
            min(ms for _, ms in samples),
        )


def _known(module: str, census: Census) -> str:
    """Itself or, for a scope that only the graph has, such as `attn1.softmax`, its parent."""
    while module and module not in census.outputs:
        module = module.rpartition(".")[0]
    return module


def _kind(kernel: Kernel, modules: Sequence[str], census: Census) -> str:
    """Of a kernel with no product. The softmax of an attention that is not fused is its own."""
    if kind := {Work.QUANTIZE: QUANTIZE, Work.REFORMAT: REFORMAT}.get(kernel.work):
        return kind
    kinds = {census.layers[m].kind if m in census.layers else OTHER for m in modules}
    return ATTENTION if kinds == {ATTENTION} else OTHER
