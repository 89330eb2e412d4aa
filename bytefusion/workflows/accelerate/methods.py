"""The methods that an accelerated module gets in place of its own.

They are set on the instance, as `from_pipe` drops a module that is not of the stock class.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor, nn

from bytefusion.errors import BytefusionError
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import (
    CONTROL,
    RESIDUAL,
    Component,
    Shapes,
    Tensors,
    add_guidance_embedding,
    id_features,
    time_features,
)
from bytefusion.workflows.accelerate.copies import Copies
from bytefusion.workflows.accelerate.model import is_refiner, modules_of
from bytefusion.workflows.accelerate.runner import Runner
from bytefusion.workflows.accelerate.seats import (
    ATTRIBUTE,
    Seat,
    calling_pipeline,
    runner_for,
    seat_of,
)
from bytefusion.workflows.accelerate.text import HiddenStates, TextOutput

log = logging.getLogger(__name__)

_MEANINGS = {
    "down_intrablock_additional_residuals": " (a T2I-Adapter's residuals)",
    "image_embeds": " (an IP-Adapter's input)",
}


def take_over(module: nn.Module, seat: Seat) -> None:
    methods: dict[str, Callable[..., Any]] = {"forward": _encode_text}
    if isinstance(module, UNet2DConditionModel):
        # Every pipeline calls the second on its modules as it ends.
        methods = {"forward": _denoise, "_reset_stateful_cache": _finish}
    elif isinstance(module, ControlNetModel):
        methods = {"forward": _control}
    elif isinstance(module, AutoencoderKL):
        names = ("_encode", "_decode", "_tiled_encode", "tiled_encode", "tiled_decode")
        methods = {name: _on_engines(name) for name in names}
    methods["_apply"] = _convert
    own = {name: MethodType(method, module) for name, method in methods.items()}
    vars(module).update(own | {ATTRIBUTE: seat})
    module._apply(lambda tensor: tensor)  # type: ignore[no-untyped-call]


def _convert(module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """What `to` calls. Weights stay on the CPU, but for the first, which `device` is read from.

    The VAE is small, and an FP16 pipeline casts it twice a call, so it goes where it is sent.
    """
    first = next(module.parameters())

    def held_back(tensor: Tensor) -> Tensor:
        wanted = change(tensor.new_empty(0))
        if tensor is first or wanted.device.type == "cpu" or isinstance(module, AutoencoderKL):
            return change(tensor)
        return tensor.to("cpu", wanted.dtype)

    with torch.inference_mode(False):
        return nn.Module._apply(module, held_back, recurse)  # type: ignore[no-untyped-call]


def _finish(unet: nn.Module) -> None:
    vars(unet)[ATTRIBUTE].runner.finish()


def _seat(module: nn.Module, *inputs: Tensor) -> Seat:
    """Also takes over the calling pipeline's modules that are new."""
    seat: Seat = vars(module)[ATTRIBUTE]
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        raise BytefusionError(
            f"An input of {seat.part} requires a gradient, and engines compute none. Call it "
            "under torch.no_grad(), or train a pipeline that is not accelerated."
        )
    pipe = calling_pipeline(module)
    if pipe is not None and (runner := runner_for(pipe, seat)):
        _join(pipe, runner, late="text_encoder" not in seat.part)
    return seat


def _join(pipe: Any, runner: Runner, late: bool) -> None:
    refiner, joined = is_refiner(pipe), set()
    if refiner and "refiner" not in runner.cast:
        raise BytefusionError("This UNet is a refiner. Call accelerate(base, refiner=pipe).")
    for part, module in modules_of(pipe).items():
        if not (seat := seat_of(module)):
            copies = Copies(part, module)
            with torch.inference_mode(False):
                copies.refresh()
            take_over(module, seat := Seat(runner, part, copies))
            if late:
                log.warning("pipe.%s is new. It runs on an engine from here on.", part)
        seat.owners.add(pipe)
        if not (refiner and part == "vae"):  # the base's is the one that calibration reads
            runner.cast[part] = seat.copies
        if module not in joined:  # a ControlNet may be listed twice
            shared = part == "refiner_text_encoder" and runner.cast["text_encoder_2"] is seat.copies
            seat.runner, seat.part = runner, "text_encoder_2" if shared else part
            joined.add(module)


def _refuse_others(part: str, arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise BytefusionError(
                f"{part} was given {name}{_MEANINGS.get(name, '')}, which its engine has no input "
                "for. Leave it out, or use a pipeline that is not accelerated."
            )


def _encode_text(
    encoder: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    output_hidden_states: bool | None = None,
    return_dict: bool | None = None,
    **others: object,
) -> TextOutput:
    seat = _seat(encoder)
    runner, part, copies = seat.runner, seat.part, seat.copies
    masked = attention_mask is not None and not attention_mask.all()
    _refuse_others(part, others | {"attention_mask": attention_mask if masked else None})
    if not 0 <= input_ids.min() <= input_ids.max() < (known := encoder.config.vocab_size):
        raise BytefusionError(
            f"{part} has {known:,} tokens, and was given an id outside them. After adding tokens "
            "to a tokenizer, call resize_token_embeddings() on its encoder."
        )
    ids = input_ids.clone()

    def run(skip: int) -> Tensors:
        with runner.using(part, copies):
            rows = [
                runner.run_skipping(part, copies, skip, row)
                if skip
                else runner.run(part, Shapes(), {"input_ids": row})
                for row in torch.split(ids, 1)
            ]
        joined = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        return {name: x.to(ids.device, encoder.dtype) for name, x in joined.items()}

    whole, depth = run(0), encoder.config.num_hidden_layers
    states = HiddenStates(depth, whole["hidden_states"], lambda skip: run(skip)["hidden_states"])
    return TextOutput(states, whole.get("text_embeds"))


def _run_denoiser(
    module: nn.Module,
    sample: Tensor,
    timestep: Tensor | float,
    text: Tensor,
    added: Mapping[str, Tensor] | None,
    attention: Mapping[str, Any] | None,
    others: dict[str, object],
    more: Tensors,
    timestep_cond: Tensor | None = None,
) -> list[Tensor]:
    added, attention = dict(added or {}), dict(attention or {})
    seat = _seat(module, sample, text, *more.values())
    if not {"text_embeds", "time_ids"} <= added.keys():
        raise BytefusionError(f"{seat.part} needs text_embeds and time_ids in added_cond_kwargs.")
    pooled, ids, scale = added.pop("text_embeds"), added.pop("time_ids"), attention.pop("scale", 1)
    named = {f"cross_attention_kwargs[{key!r}]": value for key, value in attention.items()}
    _refuse_others(seat.part, others | added | named)
    with seat.runner.using(seat.part, seat.copies, float(scale)):
        component = seat.runner.stages.components[seat.part]
        shapes = _shapes(component, sample, text)
        times = torch.as_tensor(timestep, device=sample.device).flatten()
        features = time_features(component, times)
        if timestep_cond is not None:
            features = add_guidance_embedding(component, features, timestep_cond)
        inputs = {
            "sample": sample,
            "time_features": features,
            "size_features": id_features(component, ids),
            PROMPT: text,
            "text_embeds": pooled,
        }
        outputs = seat.runner.run(
            seat.part, shapes, inputs | _rest(component, shapes, more, sample)
        )
    return [outputs[name].to(sample.device) for name in component.outputs]


def _shapes(denoiser: Component, sample: Tensor, text: Tensor) -> Shapes:
    chunk = denoiser.checkpoint.configs["text_encoder"]["max_position_embeddings"]
    if text.shape[1] % chunk:
        raise BytefusionError(
            f"prompt_embeds has {text.shape[1]} tokens, and engines are built for multiples of "
            f"{chunk}. Pad the prompt to whole chunks."
        )
    return Shapes(len(sample), sample.shape[-2], sample.shape[-1], text.shape[1])


def _rest(denoiser: Component, shapes: Shapes, given: Tensors, like: Tensor) -> Tensors:
    """A UNet that also serves a ControlNet pipeline takes zeros where there are no residuals."""
    wanted = [name for name in denoiser.inputs if name == CONTROL or name.startswith(RESIDUAL)]
    if not given:
        return {name: like.new_zeros(denoiser.shape(name, shapes)) for name in wanted}
    if list(given) != wanted:
        raise BytefusionError(
            f"{denoiser.label} was given {len(given)} residuals, and its engine takes "
            f"{len(wanted)}. They must come from a ControlNetModel that is pipe.controlnet; a "
            "T2I-Adapter's cannot be used."
        )
    return given


def _denoise(
    unet: Any,
    sample: Tensor,
    timestep: Tensor | float,
    encoder_hidden_states: Tensor,
    *,
    timestep_cond: Tensor | None = None,
    cross_attention_kwargs: Mapping[str, Any] | None = None,
    added_cond_kwargs: Mapping[str, Tensor] | None = None,
    down_block_additional_residuals: tuple[Tensor, ...] | None = None,
    mid_block_additional_residual: Tensor | None = None,
    return_dict: bool = True,
    **others: object,
) -> Any:
    if not unet.config.time_cond_proj_dim:
        others["timestep_cond"] = timestep_cond  # rejected unless it is None
    given = [*(down_block_additional_residuals or ()), mid_block_additional_residual]
    residuals = {f"{RESIDUAL}{index}": x for index, x in enumerate(given) if x is not None}
    conditions = encoder_hidden_states, added_cond_kwargs, cross_attention_kwargs
    (prediction,) = _run_denoiser(
        unet, sample, timestep, *conditions, others, residuals, timestep_cond
    )
    prediction = prediction.to(sample.dtype)
    return UNet2DConditionOutput(sample=prediction) if return_dict else (prediction,)


def _control(
    net: Any,
    sample: Tensor,
    timestep: Tensor | float,
    encoder_hidden_states: Tensor,
    controlnet_cond: Tensor,
    conditioning_scale: float = 1.0,
    *,
    added_cond_kwargs: Mapping[str, Tensor] | None = None,
    cross_attention_kwargs: Mapping[str, Any] | None = None,
    guess_mode: bool = False,
    return_dict: bool = True,
    **others: object,
) -> Any:
    reversed_colours = net.config.controlnet_conditioning_channel_order == "bgr"
    hint = {CONTROL: controlnet_cond.flip(1) if reversed_colours else controlnet_cond}
    conditions = encoder_hidden_states, added_cond_kwargs, cross_attention_kwargs
    maps = _run_denoiser(net, sample, timestep, *conditions, others, hint)
    if net.config.global_pool_conditions:
        maps = [x.mean((2, 3), keepdim=True) for x in maps]
    elif guess_mode:  # from a tenth at the first skip, in equal ratios, to all in the middle
        maps = [x * 10 ** (index / (len(maps) - 1) - 1) for index, x in enumerate(maps)]
    *down, middle = ((x * conditioning_scale).to(sample.dtype) for x in maps)
    return ControlNetOutput(down, middle) if return_dict else (down, middle)


def _on_engines(method: str) -> Callable[..., Any]:
    """The VAE's own method, on a view whose halves are engines. So its tiling is diffusers'."""

    def run(vae: Any, x: Tensor, *rest: Any, **options: Any) -> Any:
        seat = _seat(vae, x)
        runner, view = seat.runner, copy.copy(vae)

        def half(name: str, pixels: int) -> Callable[[Tensor], Tensor]:
            def each(batch: Tensor) -> Tensor:
                whole = Shapes(1, batch.shape[-2] // pixels, batch.shape[-1] // pixels)
                rows = (
                    runner.run_vae(name, whole, one, vae.use_tiling)
                    for one in torch.split(batch, 1)
                )
                return torch.cat([torch.cat([*row.values()], 1) for row in rows]).to(batch)

            return each

        for name, value in vars(vae).items():
            if isinstance(value, MethodType):
                del vars(view)[name]
        with runner.using("vae", seat.copies) as call:
            vars(view).update(
                encoder=half("vae_encoder", runner.stages.checkpoint.pixels_per_latent),
                decoder=half("vae_decoder", 1),
                quant_conv=nn.Identity(),  # the engines take in these two
                post_quant_conv=nn.Identity(),
            )
            call.images += len(x) * ("decode" in method)
            return getattr(view, method)(x, *rest, **options)

    return run
