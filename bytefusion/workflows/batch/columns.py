"""Decides which of a file's columns hold the prompt and the settings."""

from __future__ import annotations

import difflib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache

from bytefusion.errors import BytefusionError
from bytefusion.settings import BuildSettings, ImageSettings
from bytefusion.workflows.batch.cells import COLUMNS, is_label

log = logging.getLogger(__name__)

_CANONICAL_NAMES = {"prompts": "prompt", "loras": "lora", "#": "note_number"}
# Other tools' names for our settings. Ignoring such a column would give a wrong image.
_SYNONYMS = {
    **dict.fromkeys(("negative", "neg", "neg_prompt", "uc"), "negative_prompt"),
    **dict.fromkeys(("cfg", "cfg_scale", "guidance", "scale"), "guidance_scale"),
    **dict.fromkeys(("sampler", "sampler_name"), "scheduler"),
    **dict.fromkeys(("num_inference_steps", "num_steps", "sampling_steps"), "steps"),
    **dict.fromkeys(("denoise", "denoising_strength"), "strength"),
    **dict.fromkeys(("image", "init_image"), "input_image"),
    **dict.fromkeys(("resolution", "dimensions", "aspect_ratio"), "size"),
    "mask_image": "mask",
    "w": "width",
    "h": "height",
}
_RUN_SETTINGS = {
    *(field.name for field in (*fields(BuildSettings), *fields(ImageSettings))),
    *("model", "n", "n_iter", "num_images", "clip_skip"),
}


def normalize_column_name(heading: str) -> str:
    name = re.sub(r"[\s_-]+", "_", heading.strip().lower())
    return _CANONICAL_NAMES.get(name, name)


def is_known_column(name: str) -> bool:
    return name in COLUMNS or is_label(name)


@lru_cache(1024)  # JSON Lines repeat their keys in every row
def find_similar_setting(name: str) -> str | None:
    """Return the setting that an unknown column's name is a synonym or a misspelling of."""
    if name in _SYNONYMS:
        return _SYNONYMS[name]
    if name.endswith("_id"):
        return None
    return next(iter(difflib.get_close_matches(name, COLUMNS, 1, cutoff=0.75)), None)


class ColumnSelector:
    """Applies --prompt-column and --ignore-column. All names are normalized."""

    def __init__(self, prompt_column: str | None = None, ignored: Sequence[str] = ()) -> None:
        self.prompt_column = normalize_column_name(prompt_column) if prompt_column else None
        self._ignored = {normalize_column_name(name) for name in ignored}
        self._unmatched = set(self._ignored)
        self._reported: set[str] = set()

    def find_prompt_column(self, names: Sequence[str]) -> str | None:
        candidates = [self.prompt_column] if self.prompt_column else ["prompt", "caption"]
        return next((n for n in candidates if n in names and n not in self._ignored), None)

    def select_columns(self, names: Sequence[str], subject: str) -> dict[str, str]:
        """Return the setting or label of each column that is one. `subject` starts an error."""
        for name, count in Counter(names).items():
            if count > 1:
                raise BytefusionError(f"{subject} has {name!r:.40} twice.")
        self._unmatched -= set(names)
        prompt_column = self.find_prompt_column(names)
        unused = {"prompt"}  # if another column was chosen
        if prompt_column == "caption" and "image_id" in names:
            unused |= {"width", "height"}  # COCO's, which describe the captioned photograph
        selected = {}
        unexpected = []
        for name in names:
            if name == prompt_column:
                selected[name] = "prompt"
            elif name in self._ignored:
                continue
            elif name in unused:
                unexpected.append(name)
            elif is_known_column(name):
                selected[name] = name
            else:
                _reject_setting_like_column(name, subject)
                unexpected.append(name)
        self._warn_of_unused_columns(unexpected)
        return selected

    def warn_of_unmatched_options(self) -> None:
        for name in sorted(self._unmatched):
            log.warning("--ignore-column %r has no effect, as the file has no such column.", name)

    def _warn_of_unused_columns(self, names: Sequence[str]) -> None:
        if new_names := [name for name in names if name not in self._reported]:
            self._reported.update(new_names)
            log.warning(
                "These columns do not affect the images, and only go to the manifest: %s.",
                ", ".join(f"{name!r:.40}" for name in new_names),
            )


def _reject_setting_like_column(name: str, subject: str) -> None:
    if name in _RUN_SETTINGS:
        fix = "A row cannot set it"
    elif setting := find_similar_setting(name):
        fix = f"If it means {setting}, rename it"
    else:
        return
    raise BytefusionError(
        f"{subject} has {name!r:.40}, which is none of {', '.join(COLUMNS)}. {fix}. To keep it in "
        "the manifest only, name it in --ignore-column."
    )
