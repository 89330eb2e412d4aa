"""Models from the Hugging Face Hub. The network is used only while a file is missing."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub

from bytefusion.errors import BytefusionError
from bytefusion.models.files import CONFIG, INDEX, SCHEDULE, listing

log = logging.getLogger(__name__)

_TELLING = (INDEX, CONFIG)  # one of these says what a repository holds


def fetch(
    repository: str, option: str, select: Callable[[Path, Collection[str]], list[str]]
) -> tuple[Path, list[str]]:
    """The local folder of a Hub model, and the files in it that `select` chooses."""

    def download(names: Collection[str]) -> Path:
        return Path(str(hub.snapshot_download(repository, allow_patterns=list(names))))

    try:
        for name in _TELLING:
            if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
                root = Path(cached).parent
                with suppress(BytefusionError):
                    return root, select(root, listing(root))
        listed = {file.rfilename for file in hub.model_info(repository).siblings or ()}
        if not (telling := listed.intersection(_TELLING)):
            raise BytefusionError(
                f"{repository} is not in diffusers' format: it has no {INDEX} or {CONFIG}. "
                "If it holds a .safetensors file, fetch that with `hf download` and give its path."
            )
        files = select(download(telling), listed)
        log.info("Downloading %d files of %s", len(files), repository)
        # Needed files come last, so that a download is never complete but for an optional one.
        download([name for name in files if not name.endswith(("safetensors", SCHEDULE))])
        return download(files), files
    except BytefusionError:
        raise
    except Exception as error:  # the Hub client passes on whatever its HTTP library raises
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        demo = " `--model demo` needs no download." * (option == "--model")
        raise BytefusionError(
            f"{repository} is not a folder here, and cannot be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the connection, run `hf auth login` for a gated "
            f"model, or give {option} a diffusers folder.{demo}"
        ) from error
