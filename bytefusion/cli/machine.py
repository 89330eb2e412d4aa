"""The commands about this machine: what it can run, and what its cache holds."""

from __future__ import annotations

import platform
import time
from pathlib import Path

import click

from bytefusion.cli import options
from bytefusion.reports.table import megabytes, table

_PACKAGES = ("torch", "diffusers", "transformers", "nvidia-modelopt", "onnx", "openvino")
_OPTIONAL = ("onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx-cu13")


@click.command()
@options.cache_dir
def doctor(cache_dir: Path | None) -> None:
    """Show what is installed, what each back end can run here, and how to fix what is missing."""
    from importlib.metadata import PackageNotFoundError, version

    from bytefusion.engines.driver import query_driver
    from bytefusion.store import Store

    rows = [("Package", "Version"), ("python", platform.python_version())]
    for package in (*_PACKAGES, *_OPTIONAL):
        try:
            rows.append((package, version(package)))
        except PackageNotFoundError:
            fix = " (optional)" if package in _OPTIONAL else f". Run: pip install {package}"
            rows.append((package, f"not installed{fix}"))
    driver = query_driver()
    rows.append(("NVIDIA driver", driver.version if driver else "not found"))
    click.echo(table(rows, "<<") + "\n")

    from bytefusion.engines import registry

    click.echo(table([("Back end", "Here"), *registry.survey().items()], "<<"))
    click.echo(f"\nauto takes: {registry.choose(options.split({})[0], True, True)[0]}")
    click.echo(f"Cache: {Store(cache_dir).root}")


@click.group()
def cache() -> None:
    """List or remove cached statistics, ONNX files and engines."""


@cache.command("list")
@options.cache_dir
def list_entries(cache_dir: Path | None) -> None:
    """Show each artifact with its size and last use."""
    from bytefusion.store import Store

    store = Store(cache_dir)
    entries = list(store.entries())
    rows = [("Kind", "Name", "Size", "Last used")]
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        state = used if entry.finished else "unfinished"
        rows.append((entry.kind, entry.folder.name, megabytes(entry.bytes), state))
    if entries:
        click.echo(table(rows, "<<><"))
    total = megabytes(sum(entry.bytes for entry in entries))
    click.echo(f"{len(entries)} artifacts, {total}, in {store.root}")


@cache.command()
@options.cache_dir
@click.option(
    "--older-than",
    type=click.IntRange(0),
    metavar="DAYS",
    help="Remove what has not been used for this long. [default: 30]",
)
@click.option("--all", "everything", is_flag=True, help="The same as --older-than 0.")
@click.option("--statistics", is_flag=True, help="Remove statistics too; they are slow to remake.")
def prune(
    cache_dir: Path | None, older_than: int | None, everything: bool, statistics: bool
) -> None:
    """Remove unfinished and unused artifacts."""
    from bytefusion.store import Store

    if older_than is None:
        older_than = 0 if everything else 30
    elif everything:
        raise click.UsageError("Choose one of --all and --older-than.")
    removed = Store(cache_dir).prune(older_than, statistics)
    click.echo(f"Removed {len(removed)} artifacts, {megabytes(sum(e.bytes for e in removed))}")
