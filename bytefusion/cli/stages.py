"""The commands that run one stage on its own."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bytefusion.cli import options, output
from bytefusion.errors import BytefusionError, writing
from bytefusion.precision import Precision
from bytefusion.reports.table import megabytes, table
from bytefusion.settings import BuildSettings

if TYPE_CHECKING:
    from bytefusion.pipelines.stages import Stages


@click.command()
@options.model
@options.graph
@options.report
def export(model: str | None, report: Path | None, **rest: Any) -> None:
    """Write the text encoders, the UNet and the VAE as ONNX files.

    The files suit the chosen back end, which need not be installed. They take any batch and size;
    --height and --width only decide which attentions level 4 quantizes.
    """
    _make_artifacts(model, report, rest, engines=False)


@click.command()
@options.model
@options.spans
@options.report
def build(model: str | None, report: Path | None, **rest: Any) -> None:
    """Compile the engines for one size and batch, or dynamic ones for lists or ranges of them.

    A dynamic engine takes everything from the smallest to the largest, as in --height 512-1024
    --width 768,1024,1344 --batch-size 1-4. Later runs within it use it, unless there is a static
    engine for their very shape.
    """
    _make_artifacts(model, report, rest, engines=True)


@click.command()
@options.model
@options.calibration
@click.option("--output", "copy", type=options.FILE, help="Also save the statistics here.")
def calibrate(model: str | None, copy: Path | None, **rest: Any) -> None:
    """Record the UNet's ranges and sensitivities, once for every level, format and size.

    A refiner and each ControlNet get a file of their own, beside --output.
    """
    from bytefusion.calibration.recipe import plan
    from bytefusion.calibration.statistics import Statistics
    from bytefusion.store import write_atomically

    mark = b'"bytefusion.statistics":'
    output.prepare_file(copy, "--output", mark)
    settings = options.split(rest)[0]
    if settings.loras and not settings.calibrate_loras:
        raise click.UsageError(
            "A model's statistics serve for all its LoRAs. Leave out --lora, or add "
            "--calibrate-loras to calibrate with these."
        )
    stages = _stages(model, settings, building=False)
    output_paths = {}
    if copy:
        for name in stages.denoisers:
            output_paths[name] = copy if name == "unet" else copy.with_stem(f"{copy.stem}-{name}")
            output.prepare_file(output_paths[name], "--output", mark)
            _reject_other_models_statistics(stages, name, output_paths[name])
    saved = {name: stages.statistics_file(name) for name in stages.denoisers}
    for name, path in output_paths.items():
        with writing(path, "--output"):
            write_atomically(path, saved[name].read_bytes())
    saved |= output_paths
    shares = plan(Statistics.load(saved["unet"]), Precision.INT8, 3).sensitivity
    worst = sorted(shares, key=lambda name: -shares[name].error)[:10]
    rows = [(name, f"{shares[name].error:.1%}", f"{shares[name].arithmetic:.2%}") for name in worst]
    click.echo(table([("Most sensitive in INT8 at level 3", "Error", "Arithmetic"), *rows], "<>>"))
    for path in saved.values():
        click.echo(f"Statistics: {path}")


def _reject_other_models_statistics(stages: Stages, name: str, path: Path) -> None:
    """Allow `path` to be replaced only by new statistics of the same denoiser."""
    from bytefusion.calibration.statistics import Statistics

    if not (path.is_file() and path.stat().st_size):
        return
    advice = "Choose another --output, or delete that file."
    try:
        source = Statistics.source_of(path)
    except BytefusionError as error:
        raise BytefusionError(
            f"--output would overwrite {path}, whose statistics are damaged or from a later "
            f"release. {advice}"
        ) from error
    if source.get("unet") != stages.digest(name, plain=True):
        raise BytefusionError(
            f"--output would overwrite {path}, which holds the statistics of another model than "
            f"this {stages.components[name].label}. {advice}"
        )


def _stages(model: str | None, settings: BuildSettings, building: bool) -> Stages:
    from bytefusion.pipelines.stages import Stages

    return Stages(output.model_or_sdxl(model), settings, building, running=False)


def _make_artifacts(
    model: str | None, report: Path | None, rest: dict[str, Any], engines: bool
) -> None:
    settings, image_options = options.split(rest)
    settings.warn_of_unused()
    output.prepare_report(report)

    stages = _stages(model, settings, building=engines)
    img2img = image_options.pop("img2img", False)
    low, image, high = stages.checkpoint.image_range(**image_options)
    spans = stages.spans(low, image, high, img2img)
    output.announce(stages)
    quantization = output.quantization(stages, image, spans)
    listed, rows = [], [["Component", "Precision", "Size", "Kernels", "8-bit", "Path"]]
    for name in spans if engines else stages.components:
        made = (stages.engine if engines else stages.onnx)(
            name, spans.get(name) or stages.shapes(name, image)
        )
        precision, path = made.details["precision"].upper(), str(made.path)
        kernels = made.details.get("kernels")
        listed.append(
            {"component": name, "path": path, "bytes": made.bytes, "precision": precision}
            | {key: made.details[key] for key in ("kernels", "span") if made.details.get(key)}
        )
        counts = [str(kernels[part]) if kernels else "" for part in ("total", "eight_bit")]
        rows.append([name, precision, megabytes(made.bytes), *counts, path])
    content = {
        "backend": stages.backend_name,
        "artifacts": listed,
        "quantization": quantization,
        "setup_ms": stages.clock.take(),
    }
    if any("kernels" in artifact for artifact in listed):
        click.echo(table(rows, "<<>>><"))
    else:
        click.echo(table([row[:3] + row[-1:] for row in rows], "<<><"))
    for name, span in spans.items():
        if span.dynamic:
            scale = stages.checkpoint.pixels_per_latent
            tuned = span.only(span.usual).describe(scale)
            click.echo(f"{name} is dynamic: {span.describe(scale)}. It is tuned for {tuned}.")
    if engines and stages.tiled(high):
        click.echo(f"Images larger than {stages.tile_side} px square are decoded in tiles.")
    if engines and settings.target and settings.level and settings.statistics is None:
        click.echo("To run these engines on another machine, copy them and give as --statistics:")
        for name in stages.denoisers:
            click.echo(f"  {stages.statistics_file(name)}")
    output.write_report(report, content)
