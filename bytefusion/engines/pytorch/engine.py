"""A network as an engine: eager on a CPU, and as CUDA graphs on a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from bytefusion.engines.pytorch.cuda_graph import CudaGraphRunner
from bytefusion.engines.pytorch.network import Network
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import Engine, Tensors


class TorchEngine:
    """Takes inputs of any shape. With `uses_graphs`, a call with new shapes captures new graphs."""

    def __init__(self, network: Network, uses_graphs: bool) -> None:
        self._network = network
        self._uses_graphs = uses_graphs
        self._is_compiled = False
        self._shapes: dict[str, torch.Size] = {}
        self._prompt: Tensor | None = None
        self._project_prompt: Engine = network.project_prompt
        self._runner: CudaGraphRunner | None = None
        self._is_zero_negative = False

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        shapes = {name: x.shape for name, x in inputs.items()}
        if self._uses_graphs and shapes != self._shapes:
            self._shapes = {}  # so that a capture that fails is repeated
            with self._network.select_device():
                self._capture_graphs(inputs)
            self._shapes = shapes
        prompt = inputs.get(PROMPT)
        if prompt is not None and prompt is not self._prompt:
            self._project_prompt({PROMPT: prompt})
            self._is_zero_negative = _has_halves(inputs) and not prompt[: len(prompt) // 2].any()
            self._prompt = prompt
        if self._runner is None:
            return self._network.run(inputs)
        return self._runner(inputs, int(self._is_zero_negative))

    def _capture_graphs(self, inputs: Mapping[str, Tensor]) -> None:
        network = self._network
        # The previous graphs release their memory first.
        self._project_prompt = network.project_prompt
        self._runner = None
        self._prompt = None

        if PROMPT in inputs:
            prompt = {PROMPT: inputs[PROMPT]}
            self._project_prompt = CudaGraphRunner([network.project_prompt], prompt, network.device)
        variants: list[Engine] = [network.run]
        if _has_halves(inputs):
            variants = [partial(network.run_halves, is_zero_negative=z) for z in (False, True)]
        if not self._is_compiled:  # other shapes need few or no further kernels
            network.ops.compile_kernels(partial(variants[0], inputs))
            self._is_compiled = True
        self._runner = CudaGraphRunner(variants, inputs, network.device)


def _has_halves(inputs: Mapping[str, Tensor]) -> bool:
    """Return whether `inputs` are a denoiser's, with an even batch size."""
    return PROMPT in inputs and len(inputs[PROMPT]) % 2 == 0
