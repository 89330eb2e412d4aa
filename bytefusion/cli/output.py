"""What the commands print and write in common."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bytefusion import __version__
from bytefusion.errors import BytefusionError, writing

if TYPE_CHECKING:
    from bytefusion.calibration.recipe import Recipe
    from bytefusion.pipelines.spans import Span
    from bytefusion.pipelines.stages import Stages
    from bytefusion.settings import ImageSettings


def require_writable(folder: Path, option: str) -> None:
    """Fail now, not after minutes of work."""
    with writing(folder, option):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def prepare_file(path: Path | None, option: str, mark: bytes) -> None:
    """Allow only a new file, or an earlier one of its kind, which has `mark` near its start."""
    if path is None:
        return
    if path.is_file() or not path.exists():
        require_writable(path.resolve().parent, option)  # which holds the temporary file
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(256)
        if start and mark not in start:
            raise BytefusionError(f"{option} would overwrite {path}, which it did not write.")


def prepare_report(path: Path | None) -> None:
    prepare_file(path, "--report", b'"bytefusion":')


def write_report(path: Path | None, content: dict[str, Any]) -> None:
    if path is not None:
        from bytefusion.store import write_atomically

        text = json.dumps({"bytefusion": __version__, **content}, indent=2) + "\n"
        with writing(path, "--report"):
            write_atomically(path, text.encode())


def model_or_demo(model: str | None, prompted: bool = False) -> str:
    if model is None and not prompted:
        click.echo("No model given, so using the bundled demo model.", err=True)
        return "demo"
    return model_or_sdxl(model)


def model_or_sdxl(model: str | None) -> str:
    return "xl-1.0" if model is None else model


def announce(stages: Stages) -> None:
    settings = stages.settings
    level = f" at level {settings.level:g}" if settings.level else ""
    place = settings.target or stages.backend.device
    chosen = ", the fastest available" if settings.backend == "auto" else ""
    click.echo(
        f"{stages.checkpoint.name} in {stages.precision('unet').name}{level}, "
        f"for {stages.backend_name} ({place}){chosen}",
        err=True,
    )
    stages.warn_of_emulation()


def quantization(
    stages: Stages, image: ImageSettings, spans: Mapping[str, Span] | None = None
) -> dict[str, Any] | None:
    """Print what the recipes quantize, and return it for the report: the UNet's, and others'."""
    if stages.settings.level is None:
        return None
    each = {}
    for name in stages.denoisers:
        recipe = stages.recipe(name, spans[name] if spans else stages.shapes(name, image))
        assert recipe is not None
        lowering = stages.backend.lowering(stages.floats(name), recipe.precision)
        each[name] = _summary(stages.components[name].label, recipe, lowering.float_convolutions)
    return each.pop("unet") | each


def _summary(label: str, recipe: Recipe, float_convolutions: str | None) -> dict[str, Any]:
    from bytefusion.calibration.recipe import ABOVE_LEVEL, SENSITIVE

    click.echo(
        f"{label} in {recipe.precision.name} at level {recipe.level:g}: "
        f"{len(recipe.layers)} layers and {len(recipe.attentions)} attentions quantized"
    )
    sensitive = [
        recipe.sensitivity[n] for n, why in recipe.float_layers.items() if why == SENSITIVE
    ]
    if sensitive:
        click.echo(
            f"  {len(sensitive)} sensitive layers stay float: an estimated "
            f"{sum(layer.error for layer in sensitive):.0%} of the error for "
            f"{sum(layer.arithmetic for layer in sensitive):.1%} of the arithmetic"
        )
    if float_convolutions:
        count = Counter(recipe.float_layers.values())[float_convolutions]
        click.echo(f"  {count} convolutions stay float: {float_convolutions}")
    kept = (why for name, why in recipe.float_layers.items() if name.endswith(("attn1", "attn2")))
    for why, count in Counter(kept).items():
        if not why.startswith(ABOVE_LEVEL):
            click.echo(f"  {count} attentions stay float: {why}")
    return {
        "precision": recipe.precision,
        "level": recipe.level,
        "layers": list(recipe.layers),
        "attentions": list(recipe.attentions),
        "float_layers": dict(recipe.float_layers),
        "sensitivity": {name: vars(shares) for name, shares in recipe.sensitivity.items()},
    }
