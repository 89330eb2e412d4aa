"""The commands that keep engines warm: serve and batch."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

import click

from bytefusion.cli import options, output
from bytefusion.errors import BytefusionError
from bytefusion.values import lora_of


@options.without("controlnet")
@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Others need an API key.")
@click.option("--port", default=8000, show_default=True, help="0 takes any that is free.")
@click.option("--api-key", metavar="KEY", help="[default: $BYTEFUSION_API_KEY, which ps hides]")
@click.option(
    "--size",
    "sizes",
    multiple=True,
    metavar="WxH",
    help="Serve this size. Repeatable; the first is the default. [default: the model's]",
)
@click.option(
    "--named-lora",
    "named",
    multiple=True,
    metavar="NAME=PATH[:WEIGHT]",
    help="A LoRA that requests may name. A repeated name stacks them.",
)
@options.max_prompt_tokens
@click.option("--max-steps", type=int, help="That a request may ask for. [default: 100]")
@click.option("--any-guidance", is_flag=True, help="Serve guidance scales on both sides of 1.")
@click.option("--queue-size", default=16, show_default=True, help="Requests that may wait.")
@options.serving
def serve(model: str | None, named: tuple[str, ...], **rest: Any) -> None:
    """Answer OpenAI's Images API, with every engine built and warm before the first request.

    --steps, --guidance-scale and --negative-prompt are for the requests that do not set them.
    """
    loras: dict[str, list[tuple[Path, float]]] = {}
    for text in named:
        if not (parts := re.fullmatch(r"([\w.-]+)=(.+)", text)):
            raise click.UsageError(
                f"--named-lora is NAME=PATH[:WEIGHT], such as ink=ink.safetensors:0.8, not {text}."
            )
        loras.setdefault(parts[1], []).append(lora_of(parts[2]))
    precision = options.take_precision(rest)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # it warns of each malformed request

    from bytefusion.workflows.serve import serve

    serve(output.model_or_sdxl(model), named_loras=loras, precision=precision, **rest)


@click.command()
@click.argument("prompts", type=options.FILE)
@click.option(
    "--ray",
    is_flag=False,
    flag_value="",
    metavar="[ADDRESS]",
    help="Draw on the Ray cluster at ADDRESS, or on one started here. Put it after PROMPTS.",
)
@click.option("--workers", type=int, help="With --ray. [default: one for each GPU, else machine]")
@click.option(
    "--prompt-column", metavar="NAME", help="The column of prompts. [default: prompt, else caption]"
)
@click.option(
    "--ignore-column",
    "ignore_columns",
    multiple=True,
    metavar="NAME",
    help="A column that only goes to the manifest, whatever its name. Repeatable.",
)
@options.batching
def batch(
    prompts: Path, model: str | None, ray: str | None, report: Path | None, **rest: Any
) -> None:
    """Draw an image for each row of PROMPTS: text, CSV, TSV or JSON Lines.

    The options are for the rows that do not set them. Run it again to go on after a stop.
    """
    precision = options.take_precision(rest)
    output.prepare_report(report)

    from bytefusion.workflows.batch import batch

    run = batch(
        prompts, output.model_or_sdxl(model), ray=ray == "" or ray, precision=precision, **rest
    )
    click.echo(run)
    output.write_report(report, run.as_json())
    if run.failed:
        raise BytefusionError(
            f"{run.failed:,} of the rows failed. Correct them, and run this again for those."
        )
