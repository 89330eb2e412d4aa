"""Builds and loads a component's engines: one, or the two of a UNet that is cut in two."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from bytefusion.engines.job import Job
from bytefusion.engines.protocol import Backend, Kernels, Refitting
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.parts import PROMPT_FILE, STEP_FILE, cut, is_cut, step_file
from bytefusion.models.components import Engine, Tensors


def build(backend: Backend, lowering: Lowering, job: Job, folder: Path) -> Kernels | None:
    each, *once = (backend.build(part, folder) for part in jobs(lowering, job))
    if each is None or not once or (prompt := once[0]) is None:
        return each
    return Kernels(
        each.total + prompt.total,
        each.eight_bit + prompt.eight_bit,
        prompt.total,
        each.weight_bytes + prompt.weight_bytes,
        max(each.scratch_bytes, prompt.scratch_bytes),
    )


def load(backend: Backend, lowering: Lowering, job: Job, folder: Path) -> Engine:
    parts = jobs(lowering, job)
    engines = [backend.load(part, folder) for part in parts]
    return _Joined(parts, *engines) if len(engines) > 1 else engines[0]


def refit(backend: Refitting, lowering: Lowering, job: Job, engine: Engine) -> None:
    """`engine` is from `load`."""
    engines = engine.restarted() if isinstance(engine, _Joined) else [engine]
    for own, part in zip(engines, jobs(lowering, job), strict=True):
        backend.refit(own, part)


def jobs(lowering: Lowering, job: Job) -> list[Job]:
    """One for each part of the engine. The first is the one that every call runs."""
    if not is_cut(job.component, lowering):
        return [job]
    prompt, step = cut(job.component, lowering)
    step_name = STEP_FILE if job.span else step_file(step, job.shapes)
    return [
        replace(job, component=step, onnx=lambda: job.onnx().with_name(step_name)),
        replace(
            job, component=prompt, onnx=lambda: job.onnx().with_name(PROMPT_FILE), stem="prompt"
        ),
    ]


class _Joined:
    """Called like the whole. The prompt's part runs only when it is given a new tensor."""

    def __init__(self, parts: list[Job], step: Engine, prompt: Engine) -> None:
        self._step, self._prompt = step, prompt
        self._each, self._once = (part.component.inputs for part in parts)
        self._given: Tensors = {}
        self._known: Tensors = {}

    def restarted(self) -> list[Engine]:
        """Its parts, with the keys and values of their present weights forgotten."""
        self._given, self._known = {}, {}
        return [self._step, self._prompt]

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        if any(inputs[name] is not self._given.get(name) for name in self._once):
            given = {name: inputs[name] for name in self._once}
            self._known, self._given = self._prompt(given), given
        return self._step({n: x for n, x in inputs.items() if n in self._each} | self._known)
