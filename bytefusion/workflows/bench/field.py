"""Who takes part in `bench`: our configurations, and stock diffusers on the same device."""

from __future__ import annotations

import logging
import os
import platform
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch

from bytefusion.engines.pytorch import PyTorch
from bytefusion.engines.registry import native_float
from bytefusion.errors import BytefusionError
from bytefusion.pipelines.canvas import canvas_of
from bytefusion.pipelines.fast_plan import usable_fast
from bytefusion.pipelines.schedulers import legs_of, sampler_name
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.reports.speed import Speeds
from bytefusion.settings import STOCK_MODES, ImageSettings, Place
from bytefusion.values import several, whole
from bytefusion.workflows.bench.race import Contender, race
from bytefusion.workflows.bench.same_job import require_same_job, sources
from bytefusion.workflows.bench.trial import Work
from bytefusion.workflows.configurations import configuration, listed, take_shared_options

log = logging.getLogger(__name__)

MAX_ROUNDS = 100
_SUFFIXES = re.compile(r"(.*?)(?:@([\w-]+))?(\+fast)?", re.IGNORECASE | re.DOTALL)


def bench(
    model: Place = "xl-1.0",
    configs: Sequence[Place] | None = None,
    prompt: str | None = None,
    *,
    stock: str = "eager",
    rounds: int = 3,
    cold: bool = True,
    others: Sequence[Contender] = (),
    **options: Any,
) -> Speeds:
    """Each of `configs` is one of compare's, with `@BACKEND` or `+fast` after it if need be.

    `options` are those of Pipeline.load and of a pipeline's call. `others` draw the same image.
    """
    whole("--rounds", rounds or 0, 1, MAX_ROUNDS)
    if stock not in list(STOCK_MODES):
        raise BytefusionError(f"stock is one of {', '.join(STOCK_MODES)}, not {stock!r}.")
    build = take_shared_options(options)
    if cold and build.keys() & {"onnx_dir", "engine_dir"}:
        log.warning("--onnx-dir and --engine-dir have no effect without --no-cold.")
    if configs is None:
        usual = native_float(Stages(model, configuration("int8", build)[1]).backend)
        configs = [build.get("float_precision", usual), "int8"]
    chosen = [_chosen(model, config, build) for config in listed(configs)]
    max((stages.settings for _, stages, _ in chosen), key=lambda s: s.level or 0).warn_of_unused()

    first = chosen[0][1]
    image = first.checkpoint.image_settings(**options)
    prompt = first.checkpoint.usual_prompt if prompt is None else prompt
    first.require_drawable([prompt], image)
    if STOCK_MODES[stock]:
        require_same_job(first, prompt, image)
    _require_timeable(first, image)
    for _, stages, _ in chosen:
        if stages.settings.statistics is not None:  # refuses a wrong file before anyone's turn
            stages.recipe("unet", stages.shapes("unet", image))
    marked, scheduler = any(fast for *_, fast in chosen), first.scheduler(image)
    calls = usable_fast(first, replace(image, fast=image.fast or marked)).fast_calls
    work = Work(str(model), prompt, image.as_json(), {})
    contenders: dict[str, Contender] = {}
    with ExitStack() as folders:
        entering = [
            *(_stock(first, work, scheduler, mode, cold, folders) for mode in STOCK_MODES[stock]),
            *(replace(c, work=replace(c.work, prompt=prompt, image=work.image)) for c in others),
        ]
        for name, stages, fast in chosen:
            own = calls if fast or image.fast or not marked else None
            entering.append(_ours(name, stages, work, own, cold, folders))
        for contender in entering:
            if contenders.setdefault(contender.name, contender) is not contender:
                log.warning("%s is asked for twice, and is timed once.", contender.name)
        entries = race(list(contenders.values()), rounds)
    sampler, machine = sampler_name(scheduler), _machine(first.backend.device)
    return Speeds(first.checkpoint.name, image, sampler, machine, rounds, entries)


def _require_timeable(stages: Stages, image: ImageSettings) -> None:
    for picture in (image.input_image, image.mask, *several(image.control_image)):
        if not isinstance(picture, str | os.PathLike | None):
            raise BytefusionError(
                "bench draws in other processes, so it takes pictures as files, not as "
                f"{type(picture).__name__}. Save each one and give its path."
            )
    canvas_of(stages.checkpoint, image)  # refuses wrong pictures before anyone's turn
    if not legs_of(stages.checkpoint, image)[0].steps:
        raise BytefusionError(
            "The UNet would make no step, so there is none to time. "
            "Raise --strength or --refiner-start."
        )


def _chosen(model: Place, config: Place, build: dict[str, Any]) -> tuple[str, Stages, bool]:
    """Its name, its stages, which refuse what cannot run, and whether it has `+fast`."""
    match = _SUFFIXES.fullmatch(str(config))
    assert match
    spec, backend, fast = match.groups()
    if spec.lower().endswith("+fast"):
        raise BytefusionError(f"In {config}, +fast goes last, as in int8@openvino+fast.")
    name, settings = configuration(spec, build | ({"backend": backend} if backend else {}))
    return name, Stages(model, settings), bool(fast)


def _ours(
    name: str, stages: Stages, work: Work, calls: int | None, cold: bool, folders: ExitStack
) -> Contender:
    name = name.replace(stages.precision("unet").name, stages.label("unet"), 1)
    if vae := stages.settings.vae_asked:
        name += f", VAE {vae.name}"
    name += f", {stages.backend_name}" + (", fast" if calls else "")
    build = asdict(stages.settings) | {"backend": stages.backend_name}
    if cold:
        for option, kind in (("onnx_dir", "onnx"), ("engine_dir", "engines")):
            build[option] = folders.enter_context(stages.store.temporary(kind))
    work = replace(work, options={"build": build, "fast_calls": calls})
    precisions = {stages.components[part].label: stages.label(part) for part in stages.components}
    environment = _compiler_cache(stages, folders) if cold else {}
    return Contender(name, _command("ours"), work, True, cold, environment, precisions)


def _stock(
    stages: Stages, work: Work, scheduler: Any, compiled: bool, cold: bool, folders: ExitStack
) -> Contender:
    device = stages.backend.device
    backend = PyTorch(device, None)
    # BF16 is diffusers' fastest precision, because in FP16 it runs SDXL's VAE in FP32.
    fastest = Precision.BF16 if Precision.BF16 in backend.native() else native_float(backend)
    floats = stages.settings.floats_asked or fastest
    options = {
        "device": str(device),
        "dtype": str(floats.dtype).removeprefix("torch."),
        **sources(stages),
        "scheduler": [type(scheduler).__name__, dict(scheduler.config)],
        "compiled": compiled,
    }
    environment = _compiler_cache(stages, folders) if compiled and cold else {}
    name = f"diffusers {floats.name}" + (", compiled" if compiled else "")
    work = replace(work, model=str(stages.checkpoint.root), options=options)
    return Contender(name, _command("stock"), work, compiled, cold, environment)


def _compiler_cache(stages: Stages, folders: ExitStack) -> dict[str, str]:
    """The environment in which torch.compile and Triton find nothing compiled."""
    folder = str(folders.enter_context(stages.store.temporary("engines")))
    return dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)


def _command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"{__package__}.{module}"]


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads"
