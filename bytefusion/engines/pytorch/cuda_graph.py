"""Runs a function of tensors as a CUDA graph, which takes Python out of every later call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from bytefusion.models.components import Engine, Tensors


class CudaGraphRunner:
    """Captures each of `variants` for the shapes of `inputs`.

    The graphs share their input buffers and intermediate tensors. Only the first variant gets a
    warm-up call, so it must launch every kernel that the others do.
    """

    def __init__(
        self, variants: Sequence[Engine], inputs: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self._device = device
        self._last_inputs: Mapping[str, Tensor] = {}
        with torch.inference_mode(False):  # or calls outside that mode could not write to them
            self._buffers = {name: x.to(device).contiguous().clone() for name, x in inputs.items()}
        self._graphs: list[tuple[torch.cuda.CUDAGraph, Tensors]] = []
        pool = torch.cuda.graph_pool_handle()
        stream = _get_stream(device, 0)  # the default stream cannot be captured
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.no_grad(), torch.cuda.stream(stream):
            variants[0](self._buffers)  # libraries load kernels and allocate their workspaces
            for run in variants:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    self._graphs.append((graph, run(self._buffers)))
        torch.cuda.current_stream(device).wait_stream(stream)

    def __call__(self, inputs: Mapping[str, Tensor], variant_index: int = 0) -> Tensors:
        graph, outputs = self._graphs[variant_index]
        with torch.cuda.device(self._device):
            for name, buffer in self._buffers.items():
                if inputs[name] is not self._last_inputs.get(name):
                    buffer.copy_(inputs[name])
            self._last_inputs = dict(inputs)
            graph.replay()
            return {name: value.clone() for name, value in outputs.items()}


def run_concurrently(tasks: Sequence[Callable[[], Tensors]], device: torch.device) -> list[Tensors]:
    """Run each task on a separate CUDA stream, and make the current stream wait for all."""
    if device.type != "cuda":
        return [task() for task in tasks]
    current_stream = torch.cuda.current_stream(device)
    streams = [_get_stream(device, 1 + index) for index in range(len(tasks))]
    outputs = []
    for stream in streams:
        stream.wait_stream(current_stream)
    try:
        for task, stream in zip(tasks, streams, strict=True):
            with torch.cuda.stream(stream):
                outputs.append(task())
    finally:  # a capture that ends with unjoined streams stays broken for the whole process
        for stream in streams:
            current_stream.wait_stream(stream)
    return outputs


@cache
def _get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Streams are reused, because cuBLAS keeps a workspace for each one that it has run on."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
