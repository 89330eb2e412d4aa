"""The bench command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from bytefusion.cli import options, output
from bytefusion.cli.configs import CONFIGURATION_FLAGS, configs_from_flags
from bytefusion.errors import BytefusionError, writing
from bytefusion.settings import STOCK_MODES


@click.command()
@click.argument("prompt", required=False)
@click.option(
    "--config",
    "configs",
    multiple=True,
    metavar="SPEC",
    help="As for compare, then @BACKEND or +fast if you like: int8:3, fp32@onnxruntime, "
    "int8:3+fast. Give as many as you like.",
)
@click.option(
    "--stock",
    type=click.Choice(list(STOCK_MODES), case_sensitive=False),
    default="eager",
    show_default=True,
    help="How stock diffusers runs beside them.",
)
@click.option("--rounds", type=int, default=3, show_default=True, help="Turns that each one takes.")
@click.option(
    "--cold/--no-cold",
    default=True,
    help="Build every engine afresh to time a cold start, or use the cached ones. [default: cold]",
)
@options.pictures()
@options.drawing
def bench(
    prompt: str | None,
    configs: tuple[str, ...],
    model: str | None,
    output_dir: Path,
    report: Path | None,
    **rest: Any,
) -> None:
    """Time configurations and stock diffusers in turn, and plot them.

    Each format flag and each --config is a configuration; with none, they are the native float
    and --int8. With neither a prompt nor a model, it uses the small bundled demo model.
    """
    plain = not configs and not any(rest[name] for name in CONFIGURATION_FLAGS)
    configs = (*configs_from_flags(rest, default=not configs), *configs)
    output.require_writable(output_dir, "--output-dir")
    output.prepare_report(report)
    model = output.model_or_demo(model, prompt is not None)

    from bytefusion.reports.files import write_new
    from bytefusion.workflows.bench.field import bench

    speeds = bench(model, None if plain else configs, prompt, **rest)
    plot = None
    if speeds.finished:
        click.echo(f"\n{speeds}")
        with writing(output_dir, "--output-dir"):
            plot = write_new(output_dir, "bench", ".svg", speeds.svg().encode())
        click.echo(f"Saved {plot}")
    output.write_report(report, {"plot": plot and str(plot.absolute()), **speeds.as_json()})
    if failures := [f"{e.name} failed: {e.failure}" for e in speeds.entries if e.failure]:
        raise BytefusionError("\n".join(failures))
