"""Replaying a function's GPU work in one call, where Python would take longer than the work."""

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_CAPTURING = threading.Lock()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class CapturedCall:
    """`function` must never wait for the device, and must do the same work for any values.

    It runs once on `examples`, so that its kernels are compiled before the capture.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        examples: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self._inputs = [each.to(device, copy=True) for each in examples]
        self._graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
        # Autocast frees the weights that it has cached, while the graph would go on reading them.
        is_autocast = torch.is_autocast_enabled("cuda")
        uncached = torch.autocast("cuda", enabled=is_autocast, cache_enabled=False)
        with _CAPTURING, torch.cuda.device(device), uncached:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(*self._inputs)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """The next call overwrites the results."""
        for place, each in zip(self._inputs, inputs, strict=True):
            place.copy_(each, non_blocking=True)
        self._graph.replay()
        return self._outputs
