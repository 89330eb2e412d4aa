"""The compare command."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

from bytefusion.cli import options, output
from bytefusion.cli.configs import config_option, configs_from_flags
from bytefusion.cli.prompts import prompt_arguments, prompt_source
from bytefusion.errors import BytefusionError, writing
from bytefusion.settings import PERCEPTUAL_MODEL


@click.command()
@prompt_arguments
@config_option("Give as many as you like.")
@click.option("--reference", metavar="FORMAT", help="[default: the float that 8-bit runs beside]")
@click.option("--min-psnr", type=float, metavar="DB", help="Fail if a mean PSNR is below this.")
@click.option("--min-worst-psnr", type=float, metavar="DB", help="Fail if any image's is.")
@click.option(
    "--perceptual-model",
    default=PERCEPTUAL_MODEL,
    show_default=True,
    metavar="NAME",
    help="A DINOv2 Hub id or folder, or none.",
)
@options.pictures()
@options.drawing
def compare(
    prompts: tuple[str, ...],
    prompt_file: Path | None,
    configs: tuple[str, ...],
    min_psnr: float | None,
    min_worst_psnr: float | None,
    perceptual_model: str,
    model: str | None,
    output_dir: Path,
    report: Path | None,
    **rest: Any,
) -> None:
    """Score configurations against float on the same prompts and seeds, and write an HTML page.

    Each format flag and each --config is a configuration; with none, it is --int8. With neither
    a prompt nor a model, it uses the small bundled demo model.
    """
    source = prompt_source(prompts, prompt_file)
    floors = {"mean": min_psnr, "worst": min_worst_psnr}
    if any(floor is not None and not math.isfinite(floor) for floor in floors.values()):
        raise click.UsageError("A PSNR floor is a number of decibels, such as 35.")
    configs = (*configs_from_flags(rest, default=not configs), *configs)
    output.require_writable(output_dir, "--output-dir")
    output.prepare_report(report)
    model = output.model_or_demo(model, source is not None)

    from bytefusion.reports.files import write_new
    from bytefusion.workflows.compare import compare

    perceptual = None if perceptual_model.lower() == "none" else perceptual_model
    comparison = compare(model, configs, source, perceptual_model=perceptual, **rest)
    click.echo(f"\n{comparison}")
    with writing(output_dir, "--output-dir"):
        page = write_new(output_dir, "comparison", ".html", comparison.html().encode())
    click.echo(f"Saved {page}")
    output.write_report(report, {"page": str(page.absolute()), **comparison.as_json()})
    failures = [
        f"{outcome.name} has a {part} PSNR of {found:.2f} dB, below the floor of {floor:g}."
        for outcome in comparison.configurations
        for part, floor in floors.items()
        if floor is not None and (found := outcome.summary()["psnr"][part]) < floor
    ]
    if failures:
        raise BytefusionError("\n".join(failures))
