"""Each component as its stock diffusers or transformers module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from bytefusion.errors import BytefusionError
from bytefusion.models.components import CONTROL, DENOISERS, RESIDUAL, Component, Tensors
from bytefusion.models.rescale import shrink_stream
from bytefusion.models.weights import Weights

_MERGERS = "_lora_mergers"  # a layer's functions that return its merged parameters, by name


def skeleton(component: Component) -> tuple[Any, Weights]:
    """The module with no memory behind its parameters, and the weights that fit it."""
    import diffusers
    import transformers
    from accelerate import init_empty_weights

    config = dict(component.config)
    try:
        with init_empty_weights(include_buffers=False):
            if component.kind == "unet":
                # An LCM's guidance embedding arrives as a part of time_features.
                config["time_cond_proj_dim"] = None
                module = diffusers.UNet2DConditionModel.from_config(config)
            elif component.kind == "controlnet":
                module = diffusers.ControlNetModel.from_config(config)
            elif component.folder == "vae":
                module = diffusers.AutoencoderKL.from_config(config)
            elif component.kind == "text_encoder":
                module = transformers.CLIPTextModel(transformers.CLIPTextConfig(**config))
            else:
                clip = transformers.CLIPTextConfig(**config)
                module = transformers.CLIPTextModelWithProjection(clip)
    except Exception as error:  # both libraries raise many types for a bad config
        path = next((f for f in component.part.files if f.suffix == ".json"), component.label)
        raise BytefusionError(f"{path} is not a valid config: {error}") from error
    divisor = component.stream_divisor
    divisors = shrink_stream(module, divisor) if divisor > 1 else None
    weights = Weights(component.part, divisors, component.folder)
    weights.require(module.state_dict())
    return module.eval().requires_grad_(False), weights


class TorchModule:
    """A component run by PyTorch, called like an engine.

    With `streamed`, the weights stay mapped from their file, and each layer's are converted, and
    merged with the LoRAs, only while it runs. That is slower, but needs next to no memory. `adapt`
    may replace parts of the module before the rest is loaded.
    """

    def __init__(
        self,
        component: Component,
        dtype: torch.dtype,
        device: torch.device,
        streamed: bool = False,
        adapt: Callable[[Any, Weights], None] | None = None,
    ) -> None:
        self.component, self.dtype, self.device = component, dtype, device
        self.module, weights = skeleton(component)
        if adapt:
            adapt(self.module, weights)
        names = list(self.module.state_dict())
        if streamed:
            state = weights.mapped(names)
        else:
            state = {name: weights[name].to(device, dtype, copy=True) for name in names}
        self.module.load_state_dict(state, assign=True)
        for path, layer in list(self.module.named_modules()):
            for name, buffer in layer.named_buffers(recurse=False):
                setattr(layer, name, buffer.to(device))
            if streamed and list(layer.parameters(recurse=False)):
                self._stream(layer, path, weights)
        if component.kind in DENOISERS:  # the sinusoids arrive computed
            self.module.add_time_proj = nn.Identity()
            self.module.time_proj = _Given()

    def _stream(self, layer: nn.Module, path: str, weights: Weights) -> None:
        stored = dict(layer.named_parameters(recurse=False))
        device, dtype = self.device, self.dtype

        def merge_parameter(name: str, base: Tensor) -> Tensor:
            return weights.merged(f"{path}.{name}", base.to(device)).to(dtype)

        mergers = {
            name: partial(merge_parameter, name, stored.pop(name))
            for name in list(stored)
            if weights.has_updates(f"{path}.{name}")
        }
        if mergers:
            vars(layer)[_MERGERS] = mergers
            layer_class: type = type(layer)
            layer.__class__ = _create_merging_class(layer_class)

        def convert(layer: nn.Module, *_: object) -> None:
            for name, value in stored.items():
                layer._parameters[name] = nn.Parameter(value.to(device, dtype), False)

        layer.register_forward_pre_hook(convert)
        # Always, as gradient checkpointing ends a layer early by raising.
        layer.register_forward_hook(
            lambda layer, *_: layer._parameters.update(stored), always_call=True
        )

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        moved = {
            name: value.to(self.device, self.dtype if value.is_floating_point() else torch.long)
            for name, value in inputs.items()
        }
        outputs = zip(self.component.outputs, self._forward(moved), strict=True)
        return {name: value.float() for name, value in outputs}

    def _forward(self, inputs: Tensors) -> list[Tensor]:
        match self.component.kind:
            case "unet":
                residuals = [inputs[n] for n in self.component.inputs if n.startswith(RESIDUAL)]
                added = {
                    "down_block_additional_residuals": residuals[:-1] or None,
                    "mid_block_additional_residual": residuals[-1] if residuals else None,
                }
                return [self._denoise(inputs, **added).sample]
            case "controlnet":
                down, middle = self._denoise(inputs, controlnet_cond=inputs[CONTROL]).to_tuple()
                return [*down, middle]
            case "vae_decoder":
                return [self.module.decode(inputs["latents"]).sample]
            case "vae_encoder":
                return list(self.module.encode(inputs["image"]).latent_dist.parameters.chunk(2, 1))
            case name:
                text = self.module(inputs["input_ids"], output_hidden_states=True)
                pooled = [text.text_embeds] if name == "text_encoder_2" else []
                return [text.hidden_states[-2], *pooled]

    def _denoise(self, inputs: Tensors, **more: Any) -> Any:
        self.module.time_proj.features = inputs["time_features"]
        sample, text = inputs["sample"], inputs["encoder_hidden_states"]
        added = {"text_embeds": inputs["text_embeds"], "time_ids": inputs["size_features"]}
        return self.module(sample, sample.new_zeros(1), text, added_cond_kwargs=added, **more)


@cache
def _create_merging_class(layer_class: type) -> type:
    """Return a subclass that merges the LoRAs into `weight` and `bias` whenever they are read.

    So calibration sees the LoRAs outside a call too. torch's parametrizations would do the same,
    but ModelOpt 0.49 cannot convert a parametrized layer.
    """

    def read_parameter(name: str, layer: nn.Module) -> Tensor | None:
        merge: Callable[[], Tensor] | None = vars(layer)[_MERGERS].get(name)
        return merge() if merge else layer._parameters.get(name)

    properties = {name: property(partial(read_parameter, name)) for name in ("weight", "bias")}
    return type(f"Merging{layer_class.__name__}", (layer_class,), properties)


class _Given(nn.Module):
    features: Tensor

    def forward(self, _timesteps: Tensor) -> Tensor:
        return self.features
