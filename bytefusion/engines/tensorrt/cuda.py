"""The CUDA calls that running an engine needs, through PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # TensorRT adds synchronization on the default stream, and a graph cannot capture it.
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """PyTorch aligns device memory to 512 bytes, and TensorRT needs 256."""
        return torch.empty(shape, dtype=dtype, device=self._device)

    @contextmanager
    def stream(self) -> Iterator[int]:
        """Our stream's handle. Its work is ordered with the caller's, before and after."""
        with torch.cuda.device(self._device):
            caller = torch.cuda.current_stream()
            self._stream.wait_stream(caller)
            try:
                with torch.cuda.stream(self._stream):
                    yield self._stream.cuda_stream
            finally:  # even after a failure, as the caller may now reuse the buffers' memory
                caller.wait_stream(self._stream)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """On this device, with none of our work left to run."""
        with torch.cuda.device(self._device):
            self._stream.synchronize()
            yield

    def capture(self, enqueue: Callable[[], bool]) -> Callable[[], None] | None:
        """What replays `enqueue` as a CUDA graph, or None if it cannot be captured."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                enqueued = enqueue()
        except RuntimeError:
            return None
        return graph.replay if enqueued else None
