"""Prompts on the command line."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import click

from bytefusion.cli import options


def prompt_arguments(command: options.Command) -> options.Command:
    text = "A file with one on each line."
    file = click.option("--prompts", "prompt_file", type=options.FILE, help=text)
    return click.argument("prompts", metavar="[PROMPT]...", nargs=-1)(file(command))


def prompt_source(prompts: tuple[str, ...], file: Path | None) -> Path | tuple[str, ...] | None:
    if prompts and file:
        raise click.UsageError("Give prompts as arguments or with --prompts, not both.")
    refuse_files(prompts, "--prompts")
    return file or prompts or None


def refuse_files(prompts: Iterable[str], instead: str) -> None:
    for prompt in prompts:
        if os.path.isfile(prompt):  # noqa: PTH113
            raise click.UsageError(f"{prompt} is a file. To read prompts from it, use {instead}.")
