"""The parts that single files hold."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from bytefusion.errors import BytefusionError
from bytefusion.models.derived import derived_config
from bytefusion.models.files import CONFIG, read_json
from bytefusion.models.header import Header
from bytefusion.models.kinds import CONTROLNET, VAE, kind_of_folder
from bytefusion.models.markers import MARKERS
from bytefusion.models.original import is_for_training, views_of
from bytefusion.models.part import Part
from bytefusion.models.stored import Stored
from bytefusion.models.support import scale_difference
from bytefusion.models.tensor_names import GUIDANCE_PROJECTION, PREFIXES
from bytefusion.store import Store

log = logging.getLogger(__name__)

Config = Mapping[str, Any]

# A tensor that shows a network's width, and the key of its config that must agree.
_WIDTHS = {
    "unet": ("conv_in.weight", "block_out_channels"),
    "vae": ("encoder.conv_in.weight", "block_out_channels"),
}
_CLIP_WIDTH = ("final_layer_norm.weight", "hidden_size")


def network_in(header: Header, network: str, config: Config, store: Store) -> Part:
    """One network of a whole checkpoint, which `config` must describe."""
    if not header.holds(PREFIXES[network]):
        fix = "Give --vae a VAE." if network == "vae" else "Use a whole checkpoint."
        raise BytefusionError(f"{header.path} has no {network} in it. {fix}")
    return _fitted(_part(header, network, config, store))


def vae_in(header: Header, replaced: Config, store: Store) -> Part:
    """It takes the config of the VAE that it replaces, as the scale of latents is the UNet's."""
    if header.holds(PREFIXES["unet"]):
        return network_in(header, "vae", replaced, store)
    warn_of_unread(header, ["vae"])
    beside = header.path.parent
    if kind_of_folder(beside) == VAE and (
        difference := scale_difference(read_json(beside / CONFIG), replaced)
    ):
        log.warning("The config beside %s is not used. It has %s.", header.path, difference)
    return _fitted(_part(header, "vae", replaced, store))


def controlnet_in(header: Header, unet: Config, store: Store) -> Part:
    warn_of_unread(header, ["controlnet"])
    if kind_of_folder(header.path.parent) == CONTROLNET:
        return _part(header, "controlnet", read_json(header.path.with_name(CONFIG)), store)
    return denoiser_like(header, "controlnet", unet, store)


def denoiser_like(header: Header, network: str, unet: Config, store: Store) -> Part:
    """A refiner's UNet or a ControlNet, with a config made from its shapes and `unet`."""
    part = _part(header, network, unet, store)
    try:
        return replace(part, config=derived_config(Stored(part).shapes, unet))
    except LookupError as error:
        raise BytefusionError(
            f"{header.path} is not a whole {network}: it lacks {error}. Download it again."
        ) from error


def warn_of_unread(header: Header, networks: Collection[str]) -> None:
    """Of tensors outside every network. A stray one inside a network is an error."""
    prefixes = tuple(PREFIXES[network] for network in networks)
    outside = [key for key in header.shapes if not key.startswith(prefixes)]
    unread = [key for key in outside if key not in MARKERS and not is_for_training(key)]
    if unread and len(outside) < len(header.shapes):
        log.warning(
            "%s has %d tensors that are no part of SDXL and are not read, such as %s.",
            *(header.path, len(unread), unread[0]),
        )


def _part(header: Header, network: str, config: Config, store: Store) -> Part:
    renamed = header.holds(("encoder.down_blocks.", "controlnet_cond_embedding."))
    views = None if renamed else views_of(header, network, config, store)
    return Part(config, (header.path,), network, views=views)


def _fitted(part: Part) -> Part:
    """Refuses another model's config at once. Every shape is checked when a network is built."""
    (name, key), shapes = _WIDTHS.get(str(part.original), _CLIP_WIDTH), Stored(part).shapes
    width = part.config[key][0] if isinstance(part.config[key], list) else part.config[key]
    if (own := shapes.get(name, (width,))[0]) != width:
        raise BytefusionError(
            f"The {part.original} in {part.files[0]} is {own} wide, and the model's config has "
            f"{key} = {part.config[key]}. Use files of one model; --model-config names a single "
            "file's configs."
        )
    config = dict(part.config)
    if part.original == "unet" and len(first := shapes.get(name, ())) == 4:
        # An inpainting UNet differs from its base in nothing else.
        config["in_channels"] = first[1]
    if GUIDANCE_PROJECTION in shapes:
        config["time_cond_proj_dim"] = shapes[GUIDANCE_PROJECTION][-1]
    return replace(part, config=config)
