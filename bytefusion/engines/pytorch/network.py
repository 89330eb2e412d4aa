"""A component as its stock module with our blocks in it, run eagerly."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from bytefusion.engines.pytorch.blocks import Transformer, replace_blocks
from bytefusion.engines.pytorch.cuda_graph import run_concurrently
from bytefusion.engines.pytorch.loader import LayerLoader
from bytefusion.engines.pytorch.ops import TorchOps
from bytefusion.engines.pytorch.transformer import KeysAndValues
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import Component, Tensors
from bytefusion.models.modules import TorchModule
from bytefusion.models.weights import Weights

_UNUSED_HALF = {"vae_decoder": "encoder", "vae_encoder": "decoder"}


class Network:
    """`quantized` holds the 8-bit layers, as `weights.write_quantized` stores them."""

    def __init__(
        self,
        component: Component,
        quantized: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        ops: TorchOps,
    ) -> None:
        self.ops = ops
        self.device = device
        self.weight_bytes = 0

        def adapt(model: nn.Module, weights: Weights) -> None:
            if half := _UNUSED_HALF.get(component.name):
                setattr(model, half, None)
            loader = LayerLoader(model, weights, quantized, dtype, device)
            replace_blocks(model, loader, ops)
            self.weight_bytes += loader.weight_bytes

        self._module = TorchModule(component, dtype, device, adapt=adapt)
        self.model = self._module.module.to(memory_format=torch.channels_last)
        self.weight_bytes += sum(parameter.nbytes for parameter in self.model.parameters())
        self._transformers = [m for m in self.model.modules() if isinstance(m, Transformer)]
        self._prompts: list[list[KeysAndValues]] = []

    def select_device(self) -> AbstractContextManager[object]:
        """Return a context with this network's GPU as the current one, which Triton launches on."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def project_prompt(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """Compute the keys and values of cross-attention, which later runs use."""
        text = inputs[PROMPT].to(self.device, self._module.dtype)
        self._prompts = [transformer.project_prompt(text) for transformer in self._transformers]
        return {}

    def run(self, inputs: Mapping[str, Tensor]) -> Tensors:
        return self._run_rows(inputs, slice(None), is_zero_prompt=False)

    def run_halves(self, inputs: Mapping[str, Tensor], is_zero_negative: bool) -> Tensors:
        """Return the result of `run`, with each half of a denoiser's batch on a separate stream.

        One half's kernels fill the SMs that the other's leave idle. With `is_zero_negative` the
        first half's prompt embeddings must be zeros, and its cross-attention is skipped.
        """
        middle = len(inputs[PROMPT]) // 2
        tasks = [
            partial(self._run_rows, inputs, slice(middle), is_zero_negative),
            partial(self._run_rows, inputs, slice(middle, None), False),
        ]
        first, second = run_concurrently(tasks, self.device)
        return {name: torch.cat([first[name], second[name]]) for name in first}

    def _run_rows(self, inputs: Mapping[str, Tensor], rows: slice, is_zero_prompt: bool) -> Tensors:
        for transformer, prompt in zip(self._transformers, self._prompts, strict=True):
            transformer.prompt = None if is_zero_prompt else [(k[rows], v[rows]) for k, v in prompt]
        return self._module({name: x[rows] for name, x in inputs.items()})
