"""Lists and times a network's kernels, on one stream and with every cross-attention computed."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from bytefusion.engines.job import Job, create_zero_inputs
from bytefusion.engines.protocol import Call, Kernel, Listing, Work
from bytefusion.engines.pytorch.cuda_graph import CudaGraphRunner
from bytefusion.engines.pytorch.network import Network
from bytefusion.engines.pytorch.trace import listen_to_launches, record_launch
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import Engine, Tensors


def list_kernels(network: Network, job: Job) -> Listing:
    """Return the kernels of one call on zeros, after those that project the prompt."""

    def run(inputs: Mapping[str, Tensor]) -> Tensors:
        if PROMPT in inputs:
            network.project_prompt(inputs)
        return network.run(inputs)

    (call,) = _time_calls(network, run, create_zero_inputs(job.component, job.shapes), 1)
    return Listing([kernel for kernel, _ in call], network.weight_bytes)


def time_kernels(network: Network, inputs: Tensors, call_count: int) -> list[Call]:
    """Return each kernel's time in `call_count` calls that follow an untimed one."""
    if PROMPT in inputs:
        with network.select_device():
            network.project_prompt(inputs)
    return _time_calls(network, network.run, inputs, 1 + call_count)[1:]


def _time_calls(network: Network, run: Engine, inputs: Tensors, call_count: int) -> list[Call]:
    """A kernel's time runs from the end of the previous one. A GPU measures it inside a graph."""
    is_cuda = network.device.type == "cuda"
    kernels: list[Kernel] = []
    timestamps: list[Any] = []

    def record_timestamp() -> None:
        if is_cuda:
            timestamps.append(torch.cuda.Event(enable_timing=True, external=True))  # type: ignore[no-untyped-call]
            timestamps[-1].record()
        else:
            timestamps.append(1000 * time.perf_counter())

    def record_kernel(work: Work, modules: tuple[str, ...], operator: str, *details: Any) -> None:
        kernels.append(Kernel(f"{len(kernels)} {operator}", work, modules, operator, *details))
        record_timestamp()

    def run_traced(inputs: Mapping[str, Tensor]) -> Tensors:
        kernels.clear()
        timestamps.clear()
        with listen_to_launches(record_kernel):
            record_timestamp()
            return run(inputs)

    _record_stock_layers(network.model)
    call: Engine = run_traced
    if is_cuda:
        with network.select_device():
            network.ops.compile_kernels(partial(run, inputs))
        call = CudaGraphRunner([run_traced], inputs, network.device)
    calls: list[Call] = []
    for _ in range(call_count):
        call(inputs)
        if is_cuda:
            torch.cuda.synchronize(network.device)
            times = [start.elapsed_time(end) for start, end in pairwise(timestamps)]
        else:
            times = [end - start for start, end in pairwise(timestamps)]
        calls.append(list(zip(kernels, times, strict=True)))
    return calls


def _record_stock_layers(model: nn.Module) -> None:
    """Make the layers of diffusers and transformers that were not replaced record launches too."""

    def register_hooks(path: str, layer: Any) -> None:
        dtype = layer.weight.dtype
        if path.endswith((".out_proj", ".to_out.0")):  # it follows the attention itself
            parent = path.removesuffix(".0").rpartition(".")[0]
            layer.register_forward_pre_hook(
                lambda *_: record_launch(Work.ATTENTION, "attention", [parent], dtype)
            )
        work = Work.MATRIX if isinstance(layer, nn.Linear | nn.Conv2d) else Work.OTHER
        operator = type(layer).__name__
        layer.register_forward_hook(lambda *_: record_launch(work, operator, [path], dtype))

    for path, layer in model.named_modules():
        if hasattr(layer, "weight"):
            register_hooks(path, layer)
