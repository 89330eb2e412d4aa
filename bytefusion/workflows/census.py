"""How much work each of a component's modules does, from a call that computes nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bytefusion.models.components import Component, Shapes
from bytefusion.models.modules import TorchModule
from bytefusion.reports.layers import ATTENTION, LAYER_KINDS

_CONVOLUTION, _FEED_FORWARD, _QKV, _OTHER_LINEAR, _ = LAYER_KINDS


@dataclass(frozen=True)
class Load:
    """Of one convolution, linear or attention."""

    kind: str
    products: int
    lengths: tuple[int, int, int] | None = None  # an attention's queries, keys and head size


@dataclass(frozen=True)
class Census:
    layers: Mapping[str, Load]  # in the order that they finish
    outputs: Mapping[str, torch.Size]  # of every module


def take_census(component: Component, shapes: Shapes) -> Census:
    meta, outputs = torch.device("meta"), dict[str, torch.Size]()
    engine = TorchModule(component, torch.float32, meta, streamed=True)
    modules = dict(engine.module.named_modules())

    def record(name: str, _module: nn.Module, _inputs: object, output: Any) -> None:
        if isinstance(first := output[0] if isinstance(output, tuple) else output, Tensor):
            outputs[name] = first.shape

    for name, module in modules.items():
        module.register_forward_hook(partial(record, name))
    sizes = {name: component.shape(name, shapes) for name in component.inputs}
    engine(
        {n: torch.empty(size, dtype=component.dtype(n), device=meta) for n, size in sizes.items()}
    )

    layers = {}
    for name, shape in outputs.items():
        module = modules[name]
        if isinstance(module, nn.Conv2d | nn.Linear):
            layers[name] = Load(_kind(name, module), shape.numel() * module.weight[0].numel())
        elif parts := [outputs[n] for n in _projections(name) if n in outputs]:
            queries, keys = parts
            head = getattr(module, "head_dim", None) or queries[2] // module.heads
            products = 2 * queries.numel() * keys[1]
            layers[name] = Load(ATTENTION, products, (queries[1], keys[1], head))
    if component.name == "text_encoder":  # SDXL reads its last layer but one
        unused = f"layers.{component.config['num_hidden_layers'] - 1}."
        layers = {name: load for name, load in layers.items() if unused not in name}
    return Census(layers, outputs)


def _projections(attention: str) -> list[str]:
    """Its queries and its keys, by diffusers' names and by transformers'."""
    return [f"{attention}.{leaf}" for leaf in ("to_q", "to_k", "q_proj", "k_proj")]


def _kind(name: str, module: nn.Module) -> str:
    if isinstance(module, nn.Conv2d):
        return _CONVOLUTION
    if re.search(r"\.(ff|mlp)\.", name):
        return _FEED_FORWARD
    return _QKV if re.search(r"\.(to_[qkv]|[qkv]_proj)$", name) else _OTHER_LINEAR
