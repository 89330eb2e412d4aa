"""Each component's inputs and outputs, declared once for graphs, engines and checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor

from bytefusion.models.checkpoint import Checkpoint
from bytefusion.models.part import Part
from bytefusion.models.tensor_names import GUIDANCE_PROJECTION
from bytefusion.models.weights import Weights

Tensors = dict[str, Tensor]
# A component ready to run, on any back end: named tensors in, named tensors out. It may skip work
# for a tensor that it has seen, so none is changed in place between calls.
Engine = Callable[[Mapping[str, Tensor]], Tensors]
Axes = tuple[int | str, ...]

DENOISERS = ("unet", "controlnet")  # the kinds that run at every step, and that levels quantize
CONTROL = "control_image"
RESIDUAL = "residual_"  # and a number: what a ControlNet adds to one of the UNet's skips
_MOST_HALVINGS = 4


@dataclass(frozen=True)
class Shapes:
    """The sizes of the dynamic axes. Height and width are the latent's."""

    batch: int = 1
    height: int = 1
    width: int = 1
    tokens: int = 77


@dataclass(frozen=True)
class Component:
    """Inputs and outputs are FP32, whatever the precision inside, but for ids and `dtypes`."""

    name: str
    label: str  # in the latency table
    folder: str  # its part of the checkpoint
    checkpoint: Checkpoint
    inputs: Mapping[str, Axes]
    outputs: Mapping[str, Axes]
    stream_divisor: int = 1  # of a VAE; see rescale.py
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)

    @property
    def stem(self) -> str:
        """Its name in the cache, which a ControlNet keeps whatever its place in the list."""
        return "controlnet" if self.name.startswith("controlnet") else self.name

    @property
    def kind(self) -> str:
        """Which network it is."""
        kinds = {"refiner": "unet", "refiner_text_encoder": "text_encoder_2"}
        return kinds.get(self.name, self.stem)

    @property
    def part(self) -> Part:
        return self.checkpoint.parts[self.folder]

    @property
    def config(self) -> Mapping[str, Any]:
        return self.part.config

    @cached_property
    def guidance_projection(self) -> Tensor | None:
        """The FP32 matrix that maps an LCM's guidance embedding to `time_features`, with LoRAs."""
        if not self.config.get("time_cond_proj_dim"):
            return None
        return Weights(self.part, network=self.folder)[GUIDANCE_PROJECTION].float().clone()

    def dtype(self, tensor: str) -> torch.dtype:
        return torch.int32 if tensor == "input_ids" else self.dtypes.get(tensor, torch.float32)

    def shape(self, tensor: str, shapes: Shapes) -> tuple[int, ...]:
        sizes, axes = self.sizes(shapes), {**self.inputs, **self.outputs}[tensor]
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """Of every named axis."""
        sizes = dict(vars(shapes))
        for side in ("height", "width"):
            sizes[f"image_{side}"] = sizes[side] * self.checkpoint.pixels_per_latent
            for halvings in range(1, _MOST_HALVINGS + 1):
                sizes[_halved(side, halvings)] = -(-sizes[side] // (1 << halvings))
        return sizes


def components_of(checkpoint: Checkpoint) -> dict[str, Component]:
    """In the order that they run."""
    configs = checkpoint.configs
    latents: Axes = ("batch", 4, "height", "width")
    image: Axes = ("batch", 3, "image_height", "image_width")
    found: dict[str, Component] = {}

    def add(name: str, label: str, inputs: Mapping[str, Axes], outputs: Mapping[str, Axes]) -> None:
        folder = "vae" if name.startswith("vae") else name
        found[name] = Component(name, label, folder, checkpoint, inputs, outputs)

    def add_encoder(name: str, label: str, pooled: bool) -> None:
        config = configs[name]
        ids: Axes = ("batch", config["max_position_embeddings"])
        outputs: dict[str, Axes] = {"hidden_states": (*ids, config["hidden_size"])}
        if pooled:
            outputs["text_embeds"] = ("batch", config["projection_dim"])
        add(name, label, {"input_ids": ids}, outputs)

    def denoiser_inputs(name: str, encoder: str) -> dict[str, Axes]:
        config, pooled = configs[name], configs[encoder]["projection_dim"]
        return {
            "sample": ("batch", config.get("in_channels", 4), "height", "width"),
            "time_features": ("batch", config["block_out_channels"][0]),
            "size_features": ("batch", config["projection_class_embeddings_input_dim"] - pooled),
            "encoder_hidden_states": ("batch", "tokens", config["cross_attention_dim"]),
            "text_embeds": ("batch", pooled),
        }

    add_encoder("text_encoder", "CLIP", pooled=False)
    add_encoder("text_encoder_2", "CLIP 2", pooled=True)
    if "refiner" in configs:
        add_encoder("refiner_text_encoder", "Refiner CLIP", pooled=True)
    add("vae_encoder", "VAE-Enc", {"image": image}, {"mean": latents, "log_variance": latents})
    residuals = _residuals(configs["unet"]) if checkpoint.controlnets else {}
    for index, name in enumerate(checkpoint.controlnets, 1):
        inputs = denoiser_inputs(name, "text_encoder_2") | {CONTROL: image}
        add(name, "ControlNet" + f" {index}" * (index > 1), inputs, residuals)
    prediction = {"prediction": latents}
    add("unet", "UNet", denoiser_inputs("unet", "text_encoder_2") | residuals, prediction)
    if "refiner" in configs:
        add("refiner", "Refiner", denoiser_inputs("refiner", "refiner_text_encoder"), prediction)
    add("vae_decoder", "VAE-Dec", {"latents": latents}, {"image": image})
    return found


def _residuals(unet: Mapping[str, Any]) -> dict[str, Axes]:
    """One for each skip connection, and the last for the middle block."""
    widths, depths = unet["block_out_channels"], unet.get("layers_per_block", 2)
    maps = [(widths[0], 0)]
    for level, width in enumerate(widths):
        maps += [(width, level)] * (depths if isinstance(depths, int) else depths[level])
        maps.append((width, min(level + 1, len(widths) - 1)))
    return {
        f"{RESIDUAL}{index}": ("batch", width, _halved("height", times), _halved("width", times))
        for index, (width, times) in enumerate(maps)
    }


def _halved(side: str, times: int) -> str:
    return f"{side}_over_{1 << times}" if times else side


def decoder_inputs(decoder: Component, latents: Tensor) -> Tensors:
    """The UNet's finished latents, on the VAE's own scale."""
    factor, mean, deviation = _latent_scale(decoder, latents)
    return {"latents": latents / factor * deviation + mean}


def unet_latents(encoder: Component, latents: Tensor) -> Tensor:
    """The VAE's latents, on the UNet's scale."""
    factor, mean, deviation = _latent_scale(encoder, latents)
    return (latents - mean) * factor / deviation


def _latent_scale(vae: Component, like: Tensor) -> tuple[float, Tensor | int, Tensor | int]:
    factor = vae.config.get("scaling_factor", 0.18215)
    moments = [vae.config.get(f"latents_{moment}") for moment in ("mean", "std")]
    if None in moments:
        return factor, 0, 1
    mean, deviation = like.new_tensor(moments).view(2, -1, 1, 1)
    return factor, mean, deviation


# The sinusoids stay outside the graph: in 16 bits a timestep near 1000 loses its last digits.
def time_features(unet: Component, timesteps: Tensor) -> Tensor:
    return _sinusoids(unet, timesteps, unet.config["block_out_channels"][0])


def embed_guidance_scale(unet: Component, guidance_scale: float) -> Tensor | None:
    """Return diffusers' `timestep_cond`, of shape (1, n), or None if `unet` is not an LCM."""
    if not (size := unet.config.get("time_cond_proj_dim")):
        return None
    embedding: Tensor = get_timestep_embedding(torch.tensor([(guidance_scale - 1) * 1000]), size)
    return embedding


def add_guidance_embedding(unet: Component, features: Tensor, embedding: Tensor) -> Tensor:
    """Return the `time_features` of an LCM, whose graph is that of any other UNet."""
    assert unet.guidance_projection is not None
    return features + embedding.to(features) @ unet.guidance_projection.to(features).T


def size_features(unet: Component, height: int, width: int, negative: bool = False) -> Tensor:
    """The conditioning for an uncropped picture of this many pixels: shape (1, n).

    In place of the second size, a refiner reads the aesthetic score that it was published with.
    """
    each = unet.config["addition_time_embed_dim"]
    scored = unet.inputs["size_features"][1] == 5 * each
    last = [2.5 if negative else 6.0] if scored else [height, width]
    return id_features(unet, torch.tensor([[height, width, 0, 0, *last]]))


def id_features(unet: Component, time_ids: Tensor) -> Tensor:
    """From diffusers' `time_ids`, a row for each image."""
    features = _sinusoids(unet, time_ids.flatten(), unet.config["addition_time_embed_dim"])
    return features.view(len(time_ids), -1)


def _sinusoids(unet: Component, values: Tensor, width: int) -> Tensor:
    flip, shift = unet.config.get("flip_sin_to_cos", True), unet.config.get("freq_shift", 0)
    features: Tensor = get_timestep_embedding(values, width, flip, shift)
    return features
