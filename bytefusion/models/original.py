"""Diffusers' names for the tensors of a file that has the original Stable Diffusion names.

Diffusers' converters only rename, slice and transpose. Run on stand-ins, they tell where each
tensor lies in the file, which is then read in place. The answer is cached, as importing the
converters takes a second.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bytefusion import __version__
from bytefusion.errors import BytefusionError
from bytefusion.models.header import Header, has_equal_values, warn_of_conflict
from bytefusion.models.part import Part, View
from bytefusion.models.stored import Stored
from bytefusion.models.tensor_names import GUIDANCE_PROJECTION, PREFIXES, normalize_tensor_name
from bytefusion.store import Json, Store, key_of

# Keys below a network's prefix that some tools leave under diffusers' or transformers' names.
_OPEN_CLIP_UNCONVERTED = re.compile(
    r"(?:transformer\.)?(?P<name>text_model\..+|text_projection\.weight)"
)
_UNCONVERTED_KEYS = {
    "unet": re.compile(f"(?P<name>{re.escape(GUIDANCE_PROJECTION)})"),
    "text_encoder_2": _OPEN_CLIP_UNCONVERTED,
    "refiner_text_encoder": _OPEN_CLIP_UNCONVERTED,
    "vae": re.compile(
        r"(?P<name>(?:en|de)coder\.(?:down_blocks|up_blocks|mid_block|conv_norm_out)\..+)"
    ),
}
_CLIP_LEFTOVERS = ("logit_scale", "position_ids")
# The keys of a config that the converters read.
_LAYOUT = {
    "layers_per_block": 2,
    "addition_embed_type": "text_time",
    "down_block_types": [None],
    "up_block_types": [None],
    "hidden_size": None,
}


def views_of(header: Header, network: str, config: Json, store: Store) -> dict[str, View]:
    """Every tensor under the network's prefix is used, or the file is refused."""
    prefix = PREFIXES[network] if header.holds(PREFIXES[network]) else ""
    pattern = _UNCONVERTED_KEYS.get(network)
    shapes = {}
    unconverted_views = []
    for key, shape in header.shapes.items():
        if not key.startswith(prefix) or is_for_training(key.removeprefix(prefix)):
            continue
        if pattern and (match := pattern.fullmatch(key.removeprefix(prefix))):
            view = _StandIn(key, torch.empty(shape, device="meta")).view()
            unconverted_views.append((match["name"], view))
        else:
            shapes[key] = shape
    candidates = [*_convert_names(header, network, shapes, config, store), *unconverted_views]
    views: dict[str, View] = {}
    duplicates = []
    for name, view in candidates:
        stored_view = view._replace(key=header.stored_keys[view.key][0])
        first_view = views.setdefault(normalize_tensor_name(name), stored_view)
        if first_view is not stored_view:
            duplicates.append((first_view, stored_view))
    _warn_of_conflicting_views(header, duplicates)
    return views


def _warn_of_conflicting_views(header: Header, duplicates: list[tuple[View, View]]) -> None:
    for first, second in duplicates:
        stored = Stored(Part({}, (header.path,), views={"first": first, "second": second}))
        if not has_equal_values(*stored.mapped(["first", "second"])):
            warn_of_conflict(header.path, first.key, second.key)
            return


def _convert_names(
    header: Header, network: str, shapes: Mapping[str, tuple[int, ...]], config: Json, store: Store
) -> list[tuple[str, View]]:
    """Return diffusers' name and the view for each tensor that the keys of `shapes` hold."""
    layout = {key: config.get(key, default) for key, default in _LAYOUT.items()}

    def make(_folder: object) -> Json:
        stand_ins = {k: _StandIn(k, torch.empty(s, device="meta")) for k, s in shapes.items()}
        try:
            converted = _convert(network, stand_ins, layout)
        except (LookupError, TypeError, ArithmeticError) as error:
            raise BytefusionError(
                f"diffusers cannot convert the {network} in {header.path} ({error!r}): it does "
                "not fit its config. Give --model-config the folder of the model it came from."
            ) from error
        views = {name: own.view() for name, own in converted.items() if own is not None}
        if left := sorted(shapes.keys() - {view.key for view in views.values()}):
            raise BytefusionError(
                f"{header.path} holds {left[0]}, which has no place in SDXL's {network}. "
                "Use a file without that addition."
            )
        return views

    inputs = {
        "tensors": key_of(shapes),
        "layout": layout,
        "libraries": [version("diffusers"), __version__],
    }
    found = store.obtain("references", f"{network}-names", inputs, make).details
    return [
        (name, View(key, tuple(size), tuple(stride), offset))
        for name, (key, size, stride, offset) in found.items()
    ]


def is_for_training(key: str) -> bool:
    return key.startswith(("model_ema.", "loss.")) or key.endswith(_CLIP_LEFTOVERS)


def _convert(network: str, tensors: dict[str, _StandIn], layout: Json) -> Mapping[str, Any]:
    from diffusers.loaders import single_file_utils as stock

    converted: dict[str, Any]
    if network == "unet":
        converted = stock.convert_ldm_unet_checkpoint(tensors, layout)
    elif network == "vae":
        converted = stock.convert_ldm_vae_checkpoint(tensors, layout)
    elif network == "text_encoder":
        converted = stock.convert_ldm_clip_checkpoint(tensors)
    elif network == "controlnet":
        bare = {key.removeprefix(PREFIXES[network]): own for key, own in tensors.items()}
        # It tells a bare file by one key, and so would take a damaged one for empty.
        prefixed = {PREFIXES[network] + key: own for key, own in bare.items()}
        converted = stock.convert_controlnet_checkpoint(prefixed, layout)
        # diffusers 0.44 lists these names, but its converter leaves them out.
        sizes = stock.DIFFUSERS_TO_LDM_MAPPING[network]["addition_embed_type"]
        converted |= {name: bare[key] for name, key in sizes.items() if key in bare}
    else:
        encoder = SimpleNamespace(config=SimpleNamespace(**layout))
        converted = stock.convert_open_clip_checkpoint(encoder, tensors, PREFIXES[network])
    return converted


@dataclass(frozen=True)
class _StandIn:
    """A tensor with no values that remembers its key. A copy of it is itself."""

    key: str
    meta: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.meta.shape

    @property
    def ndim(self) -> int:
        return self.meta.ndim

    @property
    def T(self) -> _StandIn:
        return _StandIn(self.key, self.meta.T)

    def __getitem__(self, index: Any) -> _StandIn:
        return _StandIn(self.key, self.meta[index])

    def clone(self) -> _StandIn:
        return self

    contiguous = detach = clone

    def view(self) -> View:
        meta = self.meta
        return View(self.key, tuple(meta.shape), meta.stride(), int(meta.storage_offset()))
