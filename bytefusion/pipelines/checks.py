"""Each engine's first call, compared with the reference and with the error expected of it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from bytefusion import __version__
from bytefusion.calibration.effort import is_large
from bytefusion.engines.deviation import Deviation, count_reference_rows, measure_deviation
from bytefusion.engines.reference import BASE_TOLERANCES, WrongOutput, check, require_finite
from bytefusion.engines.simulation import simulate_precision
from bytefusion.errors import blaming
from bytefusion.models.components import Engine, Shapes, Tensors
from bytefusion.pipelines.references import get_reference_key, reference_of, run_in_fp32
from bytefusion.pipelines.stages import Stages
from bytefusion.store import MANIFEST, Artifact, Json

log = logging.getLogger(__name__)

# The largest latent sides at which the expected error is first estimated, for all larger images.
_DENOISER_PROBE_SIDE = 64
_VAE_PROBE_SIDE = 32


def calls_are_slow(stages: Stages) -> bool:
    return stages.backend.device.type == "cpu" and is_large(stages.checkpoint)


def get_check_reference(stages: Stages, name: str, shapes: Shapes) -> Tensors:
    """Return the reference that an engine of `shapes` is checked against."""
    row_count = count_reference_rows(stages.components[name], shapes.batch)
    return reference_of(stages, name, shapes, row_count)


def first_call(stages: Stages, name: str, shapes: Shapes, built: Artifact, engine: Engine) -> None:
    """Make the engine's first call, and compare it with the reference.

    With a large model on a CPU that takes seconds, so there each build is checked once a shape.
    """
    refitted = stages.refittable(name) and stages.variant(name)

    def compare(_directory: Path | None = None) -> None:
        try:
            check_engine(stages, name, shapes, engine)
        except WrongOutput:
            if not refitted:  # that engine may well be right with other LoRAs
                stages.store.discard(built.folder)  # so that the next run builds it afresh
            raise

    if calls_are_slow(stages):
        build = {"manifest": stages.store.digest(built.folder / MANIFEST), "shapes": asdict(shapes)}
        stages.store.obtain("references", f"{name}-passed", build | {"loras": refitted}, compare)
    else:
        compare()


def check_engine(stages: Stages, name: str, shapes: Shapes, engine: Engine) -> None:
    """Raise WrongOutput if `engine` does not compute component `name` in its precision."""
    component = stages.components[name]
    reference = get_check_reference(stages, name, shapes)
    device_type = "cuda" if stages.backend.device.type == "cuda" else "cpu"
    base_tolerance = BASE_TOLERANCES[device_type][stages.floats(name)]
    expected = _iterate_expected_deviations(stages, name, shapes)
    with stages.clock.stage("first call"), blaming(f"{component.label} failed"):
        check(
            engine, component, stages.precision(name), reference, shapes, base_tolerance, expected
        )


def _iterate_expected_deviations(stages: Stages, name: str, shapes: Shapes) -> Iterator[Deviation]:
    """Yield the estimate at a small size, which larger sizes share, and then that at `shapes`."""
    side = _DENOISER_PROBE_SIDE if name in stages.denoisers else _VAE_PROBE_SIDE
    probe_shapes = replace(shapes, height=min(shapes.height, side), width=min(shapes.width, side))
    for sample_shapes in dict.fromkeys([probe_shapes, shapes]):
        yield _simulate_deviation(stages, name, shapes, sample_shapes)


def _simulate_deviation(
    stages: Stages, name: str, engine_shapes: Shapes, sample_shapes: Shapes
) -> Deviation:
    """Return what the precision of the engine for `engine_shapes` loses at `sample_shapes`."""
    component = stages.fitted(name)
    precision = stages.precision(name)
    float_precision = stages.floats(name)

    def make(_directory: Path) -> Json:
        reference = get_check_reference(stages, name, sample_shapes)
        patch_module = partial(
            simulate_precision,
            float_precision=float_precision,
            recipe=stages.recipe(name, engine_shapes),
            lowering=stages.backend.lowering(float_precision, precision),
        )
        log.info("Computing the expected error of %s in %s", component.label, precision.name)
        device = stages.backend.device
        with stages.making("reference", f"PyTorch failed on {component.label}", component.folder):
            outputs = run_in_fp32(component, reference, sample_shapes, device, patch_module)
        require_finite(component, precision, outputs)
        return asdict(measure_deviation(component, outputs, reference))

    row_count = count_reference_rows(component, sample_shapes.batch)
    key = {
        "reference": get_reference_key(stages, name, sample_shapes, row_count),
        "graph": stages.graph_key(name, engine_shapes),
        "floats": float_precision,
        "bytefusion": __version__,
    }
    artifact = stages.store.obtain("references", f"{component.stem}-error", key, make)
    return Deviation(**artifact.details)
