"""Reads a live module's weights and LoRAs, and refuses all else that was done to it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from bytefusion.errors import BytefusionError
from bytefusion.workflows.accelerate.changes import Counted

# These all compute plain attention.
_PROCESSORS = ("AttnProcessor", "AttnProcessor2_0", "SlicedAttnProcessor", "XFormersAttnProcessor")
_LEFT_BY_FUSING = {"to_qkv", "to_kv"}  # only a fused processor reads them
_IDLE = ("training", "gradient_checkpointing", "fused_projections", "name_or_path")
_PLAIN = (bool, int, float, str, tuple)


@dataclass(frozen=True)
class Lora:
    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Weight:
    base: Tensor
    loras: tuple[Lora, ...] = ()

    def merged(self) -> Tensor:
        total = self.base.detach()
        for lora in self.loras:
            up, down = (
                x.detach().to(total.device).float().flatten(1) for x in (lora.up, lora.down)
            )
            total = total.float().flatten(1).addmm(up, down, alpha=lora.scale)
        return total.reshape(self.base.shape)


def stock_twin(module: Any) -> nn.Module:
    """What the module's config describes, with no weights."""
    with torch.device("meta"):
        if hasattr(module, "from_config"):
            twin: nn.Module = type(module).from_config(dict(module.config))
        else:
            twin = type(module)(copy.deepcopy(module.config))
    return twin


def weights_of(label: str, module: nn.Module, twin: nn.Module) -> dict[str, Weight]:
    """By their names in a checkpoint. `label` names the module in errors."""
    if getattr(module, "encoder_hid_proj", None) is not None:
        _refuse(label, "an IP-Adapter", "Call pipe.unload_ip_adapter().")
    return {name.removeprefix(f"{label}."): own for name, own in _walk(label, module, twin)}


def _walk(path: str, layer: Any, twin: nn.Module) -> Iterator[tuple[str, Weight]]:
    loras: tuple[Lora, ...] = ()
    if type(layer).__module__.startswith("peft.") and hasattr(layer, "base_layer"):
        for part in layer.modules():
            _require_unhooked(path, part)
        layer, loras = layer.base_layer, tuple(_loras(path, layer))
    _require_stock(path, layer, twin)
    for name, weight in layer.named_parameters(recurse=False):
        if weight.is_meta or type(weight) is not Counted or weight.dtype.itemsize < 2:
            held = "no values" if weight.is_meta else f"a {weight.dtype} {type(weight).__name__}"
            _refuse(f"{path}.{name}", held, "Load the model in float, with no offloading.")
        yield f"{path}.{name}", Weight(weight, loras if name == "weight" else ())
    for name, child in twin._modules.items():
        if child is not None:
            yield from _walk(f"{path}.{name}", layer._modules.get(name), child)


def _loras(path: str, layer: Any) -> Iterator[Lora]:
    if layer.merged and layer.disable_adapters:
        _refuse(path, "a LoRA that is both fused and disabled", "Call pipe.unfuse_lora().")
    if layer.merged or layer.disable_adapters:
        return
    fuse = "Fuse it into the weights first, with pipe.fuse_lora()."
    if not hasattr(layer, "lora_A") or isinstance(layer.base_layer, nn.Embedding):
        _refuse(path, f"an adapter of type {type(layer).__module__}.{type(layer).__name__}", fuse)
    for name in layer.active_adapters:
        if name in layer.lora_A:
            down, up = layer.lora_A[name], layer.lora_B[name]
            if name in layer.lora_variant or up.bias is not None:
                _refuse(path, f"the adapter {name!r}, a DoRA or another variant of LoRA", fuse)
            yield Lora(down.weight, up.weight, float(layer.scaling[name]))


def _require_stock(path: str, layer: Any, twin: nn.Module) -> None:
    restore = "Put the stock layer back."
    if type(layer) is not type(twin):
        _refuse(path, f"a {type(layer).__name__} in place of {type(twin).__name__}", restore)
    _require_unhooked(path, layer)
    own = vars(layer)
    if all(own.get(factor) for factor in ("s1", "s2", "b1", "b2")):
        _refuse(path, "FreeU", "Call pipe.disable_freeu().")
    if hasattr(twin, "processor"):
        kind = type(layer.processor)
        stock = kind.__name__ in _PROCESSORS and kind.__module__.startswith("diffusers.")
        if not stock:
            fix = "Call the model's set_default_attn_processor()."
            _refuse(path, f"the attention processor {kind.__name__}", fix)
    present = {name for name, child in layer._modules.items() if child is not None}
    if added := present - twin._modules.keys() - _LEFT_BY_FUSING:
        _refuse(path, f"the added layer {min(added)}", "Remove it.")
    if "." in path:  # the attributes of the whole are settings, such as a VAE's tile size
        for name, value in vars(twin).items():
            compared = isinstance(value, _PLAIN) and name[0] != "_" and name not in _IDLE
            if compared and own.get(name) != value:
                _refuse(path, f"{name} = {own.get(name)!r}", f"Set it back to {value!r}.")


def _require_unhooked(path: str, layer: nn.Module) -> None:
    own = vars(layer)
    if "_hf_hook" in own:
        fix = "Call pipe.remove_all_hooks(), and give accelerate low_vram=True."
        _refuse(path, "a hook for offloading", fix)
    if own.get("_compiled_call_impl"):
        _refuse(path, "a forward from torch.compile", "Leave out compile().")
    if "forward" in own and not _is_harmless(own["forward"], layer):
        _refuse(path, "a replaced forward", "Remove the hook, cache or patch that set it.")
    if "." in path:  # hooks on the whole still run, around its engine
        for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()):
            # transformers collects the hidden states with hooks of its own.
            if not getattr(hook, "__module__", "").startswith("transformers."):
                name = getattr(hook, "__name__", type(hook).__name__)
                _refuse(path, f"the forward hook {name}", "Remove it.")


def _is_harmless(forward: Any, layer: nn.Module) -> bool:
    """Ours, or the layer's own, which a hook leaves behind when it is removed."""
    function = getattr(forward, "__func__", None)
    ours = getattr(function, "__module__", "").startswith(f"{__package__}.")
    return ours or function is type(layer).forward


def _refuse(path: str, what: str, fix: str) -> NoReturn:
    raise BytefusionError(f"pipe.{path} has {what}, which the engines cannot run. {fix}")
