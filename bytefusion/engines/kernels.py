"""Keeps an engine's list of kernels, and reads it against the recipe, for every back end."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

from bytefusion.engines.job import Job
from bytefusion.engines.protocol import PRODUCTS, Kernel, Kernels, Listing, Unavailable, Work
from bytefusion.precision import Precision

log = logging.getLogger(__name__)

MUCH = 0.1  # of the quantized layers' arithmetic


def try_listing(job: Job, list_kernels: Callable[[], Listing]) -> Listing | None:
    """Return `list_kernels()`, or warn and return None, so that a finished engine is not lost."""
    try:
        return list_kernels()
    except Exception as error:  # each library, and each format of its list, fails in its own way
        log.warning(
            "%s was built, but its kernels could not be listed (%s: %s). The engine is kept; "
            "whether its layers compiled to the requested precision is unknown.",
            job.component.label,
            type(error).__name__,
            error,
        )
        return None


def save_listing(job: Job, folder: Path, listing: Listing) -> None:
    _listing_file(job, folder).write_text(json.dumps(asdict(listing), separators=(",", ":")))


def load_listing(job: Job, folder: Path) -> Listing:
    if not (path := _listing_file(job, folder)).exists():
        raise Unavailable(f"{folder} has no list of kernels. Remove it, so that it is built again")
    saved = json.loads(path.read_bytes())
    for kernel in saved["kernels"]:
        kernel["work"], kernel["modules"] = Work(kernel["work"]), tuple(kernel["modules"])
        kernel["precision"] = kernel["precision"] and Precision(kernel["precision"])
    return Listing(**saved | {"kernels": [Kernel(**kernel) for kernel in saved["kernels"]]})


def products_by_module(kernels: Iterable[Kernel]) -> dict[str, list[Kernel]]:
    found: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        for module in kernel.modules if kernel.work in PRODUCTS else ():
            found.setdefault(module, []).append(kernel)
    return found


def checked(job: Job, listing: Listing, eight_bit: int | None = None) -> Kernels:
    """Count a new engine's kernels, and warn if much of what is quantized is not native."""
    # The prompt's part runs once an image, and would only repeat the warning.
    if job.stem != "prompt" and (faults := _faults(job, listing)):
        log.warning(
            "%s may be slower than float: %s. For the same model, format and size, `bytefusion "
            "inspect` names the layers, and `bytefusion profile` times them and gives the fix.",
            job.component.label,
            ", and ".join(faults),
        )
    if eight_bit is None:
        eight_bit = sum(bool(k.precision and k.precision.quantized) for k in listing.kernels)
    return Kernels(len(listing.kernels), eight_bit, 0, listing.weight_bytes, listing.scratch_bytes)


def _faults(job: Job, listing: Listing) -> list[str]:
    if (recipe := job.recipe()) is None:
        return []
    found, asked, faults = products_by_module(listing.kernels), recipe.precision, []

    def native(kernel: Kernel) -> bool:
        return kernel.precision is asked and not kernel.reference

    shares = {n: recipe.sensitivity[n].arithmetic for n in recipe.layers if n in found}
    lost = [name for name in shares if not all(map(native, found[name]))]
    if lost and (share := sum(shares[name] for name in lost) / sum(shares.values())) >= MUCH:
        faults.append(f"{share:.0%} of its {asked.name} arithmetic has float or reference kernels")
    attentions = [found[name] for name in recipe.attentions if name in found]
    if loose := sum(not all(native(k) and k.work is Work.ATTENTION for k in a) for a in attentions):
        faults.append(f"{loose} of {len(attentions)} attentions are not fused in {asked.name}")
    return faults


def _listing_file(job: Job, folder: Path) -> Path:
    return folder / f"listing-{job.stem}.json"
