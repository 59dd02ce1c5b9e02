"""A small model's forward and backward pass as one CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastweight._model.network import Network
from fastweight._ops.cuda_graph import CapturedCall

Batch = Sequence[Tensor]
"""The inputs, the targets, and the tensors of any evidence."""

# Parameters times tokens. Above this, a pass keeps even an H100 busy for longer than Python needs
# to launch it, and a graph would only hold on to the pass's memory.
_MOST_WORK = 2e12


class CapturedPass:
    def __init__(self, network: Network, summed_loss: Callable[[Batch], Tensor]) -> None:
        self._network, self._summed_loss = network, summed_loss
        self._parameters = [each for each in network.parameters() if each.requires_grad]
        self._size = sum(each.numel() for each in self._parameters)
        self._call: CapturedCall | None = None

    def pays_for(self, tokens: int) -> bool:
        return self._network.is_capturable and self._size * tokens <= _MOST_WORK

    def capture(self, batch: Batch) -> None:
        """The first call draws random numbers, so seed the pass after it."""
        if self._call is None:
            self._call = CapturedCall(self._pass, [torch.ones(()), *batch], self._network.device)

    def release(self) -> None:
        self._call = None

    def __call__(self, batch: Batch, weight: float) -> Tensor:
        """Set the gradients to those of `weight` times the summed loss, and return that sum."""
        assert self._call is not None
        loss, *gradients = self._call(torch.full((), weight, device=batch[0].device), *batch)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss

    def _pass(self, weight: Tensor, *batch: Tensor) -> list[Tensor]:
        loss = self._summed_loss(batch)
        gradients = torch.autograd.grad(loss, self._parameters, weight)
        return [loss.detach(), *(each.contiguous() for each in gradients)]
