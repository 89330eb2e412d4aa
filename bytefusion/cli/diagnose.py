"""The commands that say what was compiled, where the time goes, and what would be faster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from bytefusion.cli import options, output
from bytefusion.cli.configs import config_option, configs_from_flags
from bytefusion.cli.prompts import prompt_arguments, prompt_source
from bytefusion.errors import BytefusionError, writing
from bytefusion.precision import Precision
from bytefusion.reports.files import write_new

_layers = click.option("--layers", is_flag=True, help="List every layer.")


def _components(default: str) -> Callable[[options.Command], options.Command]:
    names = "text_encoder, text_encoder_2, unet, vae_decoder, vae_encoder, refiner or controlnet"
    return click.option(
        "--component",
        "components",
        multiple=True,
        metavar="NAME",
        help=f"{names}. Give as many as you like. [default: {default}]",
    )


@click.command()
@_layers
@_components("those of txt2img")
@options.model
@options.graph
@options.engine
@options.report
def inspect(
    layers: bool, components: tuple[str, ...], model: str | None, report: Path | None, **rest: Any
) -> None:
    """Show each layer's precision as asked and as compiled, and why they differ.

    It builds the engines that are missing. With --target it needs no GPU.
    With no model, it uses the small bundled demo model.
    """
    settings, shape = options.split(rest)
    output.prepare_report(report)
    model = output.model_or_demo(model)

    from bytefusion.workflows.inspect import inspect

    found = inspect(model, components=components or None, **asdict(settings), **shape)
    click.echo(f"\n{found.text(layers)}")
    output.write_report(report, found.as_json())


@options.without("target")
@click.command()
@config_option("Give one or two.")
@_layers
@_components("the UNet, and any other that is quantized")
@click.option("--calls", type=int, help="How many to time. [default: 15; 3 for SDXL on a CPU]")
@options.model
@options.graph
@options.engine
@options.output_dir
@options.report
def profile(
    configs: tuple[str, ...],
    layers: bool,
    components: tuple[str, ...],
    model: str | None,
    output_dir: Path,
    report: Path | None,
    **rest: Any,
) -> None:
    """Time each layer in two configurations, and say what is slow and how to fix it.

    Each format flag and each --config is a configuration; with none, it is --int8. An 8-bit one
    alone is set beside float. It saves an HTML page, and a trace for ui.perfetto.dev. With no
    model, it uses the small bundled demo model.
    """
    configs = (*configs_from_flags(rest, default=not configs), *configs)
    output.require_writable(output_dir, "--output-dir")
    output.prepare_report(report)
    model = output.model_or_demo(model)

    from bytefusion.workflows.profile import profile

    found = profile(model, configs, components=components or None, **rest)
    with writing(output_dir, "--output-dir"):
        page = write_new(output_dir, "profile", ".html", found.html().encode())
        trace = write_new(output_dir, page.stem, ".trace.json", found.trace().encode())
    click.echo(f"Saved {page} and {trace}\n\n{found.text(layers)}")
    files = {"page": str(page.absolute()), "trace": str(trace.absolute())}
    output.write_report(report, files | found.as_json())


@options.without("quant_level", "recipe", "target", "fast", "fast_calls")
@click.command()
@prompt_arguments
@click.option(
    "--min-psnr",
    type=float,
    default=30.0,
    show_default=True,
    metavar="DB",
    help="The least mean PSNR against float that a recipe must hold.",
)
@click.option(
    "--output",
    "recipe_file",
    type=options.FILE,
    help="A new file for the recipe. [default: recipe.toml in --output-dir]",
)
@click.option("--keep-engines", is_flag=True, help="Keep those of the recipes that lose, too.")
@options.drawing
def tune(
    prompts: tuple[str, ...],
    prompt_file: Path | None,
    min_psnr: float,
    recipe_file: Path | None,
    keep_engines: bool,
    model: str | None,
    output_dir: Path,
    report: Path | None,
    **rest: Any,
) -> None:
    """Find the fastest recipe that holds --min-psnr on this device, and write it for --recipe.

    It tries each level of the native 8-bit formats, or of --int8 or --fp8, and then groups of
    layers in float. The answer may be float. With neither a prompt nor a model, it uses the small
    bundled demo model.
    """
    source = prompt_source(prompts, prompt_file)
    formats = [precision for precision in Precision if rest.pop(precision)]
    path, option = (recipe_file, "--output") if recipe_file else (None, "--output-dir")
    if path and (path.exists() or (report and path.resolve() == report.resolve())):
        raise BytefusionError(f"--output would overwrite {path}. Choose another name.")
    path = path or output_dir / "recipe.toml"
    output.require_writable(path.parent, option)
    output.prepare_report(report)
    model = output.model_or_demo(model, source is not None)

    from bytefusion.workflows.tune import command_for, tune

    tuning = tune(
        model, source, min_psnr=min_psnr, formats=formats, keep_engines=keep_engines, **rest
    )
    click.echo(f"\n{tuning}")
    with writing(path, option):
        path = write_new(path.parent, path.stem, path.suffix, tuning.recipe.encode())
    output.write_report(report, {"recipe": str(path.absolute()), **tuning.as_json()})
    click.echo(f"Saved {path}. To use it:\n    {command_for(model, path, rest)}")
