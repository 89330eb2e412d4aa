"""SDXL's UNet and VAE decoder in the torch backend, with no checkpoint and no calibration."""

from dataclasses import replace
from unittest.mock import patch

import diffusers
import torch

from benchmarks.checkpoint import UNET, VAE
from bytefusion.calibration.levels import level_of, matrix_layers
from bytefusion.calibration.recipe import PROMPT_READERS
from bytefusion.engines.pytorch.kernels.gpu import GpuSpec
from bytefusion.engines.pytorch.network import Network
from bytefusion.engines.pytorch.weights import DOUBLING
from bytefusion.models import modules
from bytefusion.models.components import components_of
from bytefusion.models.opening import open_checkpoint
from bytefusion.settings import BuildSettings

GPUS = {
    "sm75": GpuSpec(75, 40, 64 * 1024),  # T4
    "sm80": GpuSpec(80, 108, 163 * 1024),  # A100
    "sm89": GpuSpec(89, 128, 99 * 1024),  # RTX 4090
    "sm90": GpuSpec(90, 132, 227 * 1024),  # H100
    "sm120": GpuSpec(120, 170, 99 * 1024),  # RTX 5090
}


class RandomWeights:
    """Takes the place of `Weights`. On the meta device it needs no memory."""

    def __init__(self, shapes, device):
        self.shapes = shapes
        self._device = device

    def __getitem__(self, name):
        shape = self.shapes[name]
        values = torch.randn(shape, device=self._device)
        if len(shape) == 1:
            return 0.02 * values + name.endswith("weight")
        return values * (3 * shape[1:].numel()) ** -0.5


def create_component(name):
    checkpoint = open_checkpoint("demo", BuildSettings())
    with torch.device("meta"):
        unet, vae = diffusers.UNet2DConditionModel(**UNET), diffusers.AutoencoderKL(**VAE)
    configs = {
        "unet": unet.config,
        "vae": vae.config,
        "text_encoder_2": {**checkpoint.configs["text_encoder_2"], "projection_dim": 1280},
    }
    parts = {key: replace(checkpoint.parts[key], config=value) for key, value in configs.items()}
    component = components_of(replace(checkpoint, parts={**checkpoint.parts, **parts}))[name]
    return component, unet if name == "unet" else vae


def create_quantized_layers(model, dtype, device):
    """Return the tensors of an engine's file at level 3."""
    tensors = {}
    for name, layer in matrix_layers(model).items():
        if (
            level_of(name) is None
            or name.endswith(PROMPT_READERS)
            or name.startswith(("encoder.", "decoder.mid_block.attentions"))
        ):
            continue
        shapes = {name: layer.weight.movedim(1, -1).shape}
        output_count, channel_count = layer.weight.shape[:2]
        if ".upsamplers." in name:
            shapes[name + DOUBLING] = torch.Size([4 * output_count, 2, 2, channel_count])
        for key, shape in shapes.items():
            scale = (3 * shape[1:].numel()) ** -0.5 / (40 * 20)
            tensors |= {
                f"{key}/weight": (40 * torch.randn(shape, device=device))
                .clamp(-127, 127)
                .to(dtype),
                f"{key}/scale": torch.full(shape[:1], scale, device=device),
                f"{key}/bias": torch.zeros(shape[0], device=device),
                f"{key}/factor": torch.full([channel_count], 20.0, device=device),
                f"{key}/offset": torch.zeros(channel_count, device=device),
            }
    return tensors


def create_network(name, dtype, ops, device):
    """Return the component `name` and its network, in FP16 or the 8-bit `dtype`."""
    component, model = create_component(name)
    model.eval().requires_grad_(False)
    quantized = create_quantized_layers(model, dtype, device) if dtype.itemsize == 1 else {}
    weights = RandomWeights({key: x.shape for key, x in model.state_dict().items()}, device)
    with patch.object(modules, "skeleton", return_value=(model, weights)):
        return component, Network(component, quantized, torch.float16, device, ops)


def create_inputs(component, shapes, device):
    return {
        name: torch.randn(component.shape(name, shapes), device=device) for name in component.inputs
    }
