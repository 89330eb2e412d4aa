"""The command line. It parses and prints; heavy imports wait until a command runs."""

from __future__ import annotations

import gc
import logging
import os
import sys
from typing import Any

import click

from bytefusion import __version__
from bytefusion.cli.bench import bench
from bytefusion.cli.compare import compare
from bytefusion.cli.diagnose import inspect, profile, tune
from bytefusion.cli.draw import img2img, inpaint, txt2img
from bytefusion.cli.machine import cache, doctor
from bytefusion.cli.production import batch, serve
from bytefusion.cli.stages import build, calibrate, export
from bytefusion.errors import BytefusionError


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        for library in ("DIFFUSERS", "TRANSFORMERS"):
            os.environ.setdefault(f"{library}_VERBOSITY", "error")
        if not sys.stderr.isatty():  # the Hub client writes its file count bar to logs too
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        log, handler = logging.getLogger("bytefusion"), _Echo()
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (BytefusionError, OSError) as error:
            raise click.ClickException(str(error)) from error
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            log.propagate = True


@click.group(
    cls=_Commands,
    commands=[
        txt2img,
        img2img,
        inpaint,
        serve,
        batch,
        compare,
        bench,
        inspect,
        profile,
        tune,
        export,
        calibrate,
        build,
        doctor,
        cache,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="bytefusion")
def main() -> None:
    """Stable Diffusion XL in FP16, INT8 and FP8, with a latency table per module.

    Start with `txt2img`, which runs whichever of export, calibrate and build is missing.
    """


def run() -> None:
    """The command as a process of its own."""
    # Imports make a million objects that stay, and searching them for cycles takes seconds.
    gc.set_threshold(100_000, 20, 100)
    try:
        main()
    finally:
        # Freezing skips the interpreter's final collection. Triton 3.9's bindings (nanobind) report
        # every object that is still alive after that collection as a leak.
        if "triton" not in sys.modules:
            gc.freeze()
