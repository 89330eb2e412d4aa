"""Shows what one configuration's engines compiled to, with a verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.pipelines.stages import Stages
from bytefusion.reports.layers import Inspection
from bytefusion.settings import BuildSettings, Place, given
from bytefusion.workflows.commands import Commands
from bytefusion.workflows.compiled import (
    compiled,
    components_named,
    conditions,
    require_describing,
    take_shape_options,
    title_of,
)
from bytefusion.workflows.verdict import faults_as_compiled


def inspect(
    model: Place = "xl-1.0", *, components: str | Sequence[str] | None = None, **options: Any
) -> Inspection:
    """`options` are those of Pipeline.load, and the size, batch_size and guidance_scale.

    Engines that are missing are built.
    """
    shape = take_shape_options(options)
    if unknown := options.keys() - {field.name for field in fields(BuildSettings)}:
        raise BytefusionError(f"inspect has no option {min(unknown)!r}.")
    settings = BuildSettings(**given(BuildSettings, options))
    settings.warn_of_unused()
    stages = Stages(model, settings, running=False)
    names = components_named(stages, components or stages.needed())
    require_describing(stages)
    image = stages.checkpoint.image_settings(**shape)
    found = {name: compiled(stages, name, stages.shapes(name, image))[0] for name in names}
    commands = Commands(model, stages, shape)
    findings = [fault for own in found.values() for fault in faults_as_compiled(own, commands)]
    title = f"{conditions(stages, image)}, in {title_of(stages)}"
    return Inspection(title, stages.backend_name, found, findings)
