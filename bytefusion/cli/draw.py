"""The commands that draw: txt2img, img2img and inpaint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from bytefusion.cli import options, output
from bytefusion.cli.prompts import refuse_files
from bytefusion.errors import writing

_prompts = click.argument("prompts", metavar="[PROMPT]...", nargs=-1)


@click.command()
@_prompts
@options.drawing
def txt2img(**given: Any) -> None:
    """Draw images from prompts, and show where the time went.

    With neither a prompt nor a model, it draws with the small bundled demo model.
    """
    _draw(**given)


@click.command()
@_prompts
@options.pictures("--input-image")
@options.drawing
def img2img(**given: Any) -> None:
    """Redraw a picture to suit the prompts, the more so the higher --strength is."""
    _draw(**given)


@click.command()
@_prompts
@options.pictures("--input-image", "--mask")
@options.drawing
def inpaint(**given: Any) -> None:
    """Redraw the part of a picture that a mask marks, with any model or an inpainting one."""
    _draw(**given)


def _draw(
    prompts: tuple[str, ...], model: str | None, output_dir: Path, report: Path | None, **rest: Any
) -> None:
    # A bare word is a prompt, whatever files are here.
    refuse_files((prompt for prompt in prompts if "." in prompt), "`bytefusion batch`")
    settings, image_options = options.split(rest)
    settings.warn_of_unused()
    output.require_writable(output_dir, "--output-dir")
    output.prepare_report(report)
    model = output.model_or_demo(model, bool(prompts))

    from bytefusion.pipelines.pipeline import Pipeline
    from bytefusion.pipelines.stages import Stages
    from bytefusion.reports.png import save_new

    stages = Stages(model, settings)
    image = stages.checkpoint.image_settings(**image_options)
    output.announce(stages)
    if not prompts:
        prompts = (stages.checkpoint.usual_prompt,)
        click.echo(f"Prompt: {prompts[0]}", err=True)
    if len(prompts) > 1 and not any(" " in prompt for prompt in prompts):
        click.echo(
            f"Drawing {len(prompts)} one-word prompts. For one prompt, use quotes.", err=True
        )
    pipe, paths, seeds, latencies = Pipeline(stages), [], [], []
    for batch in pipe.batches(prompts, **image_options):
        for picture, prompt, seed in zip(batch.images, batch.prompts, batch.seeds, strict=True):
            with writing(output_dir, "--output-dir"):
                paths.append(str(save_new(picture, output_dir, prompt, seed).absolute()))
            click.echo(f"Saved {output_dir / Path(paths[-1]).name}")
        seeds += batch.seeds
        latencies.append(batch.latency)

    image = pipe.drawn or image  # with the length of the last prompt
    quantization = output.quantization(stages, image)
    kernels = stages.engine("unet", stages.shapes("unet", image)).details["kernels"]
    if quantization and kernels:
        click.echo(
            f"  compiled to {kernels['total']} kernels, {kernels['eight_bit']} of them 8-bit"
        )
    latency = sum(latencies[1:], latencies[0])
    click.echo(f"\n{latency}")
    tile = stages.tile_side if stages.tiled(image) else None
    details = {"quantization": quantization, "unet_kernels": kernels, "vae_tile": tile}
    output.write_report(report, {"images": paths, "seeds": seeds, **latency.as_json(), **details})
