"""What a step asks of the way in which processes share a network, and the way of DDP."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastweight._model.network import Network, Role

# The time of a smaller exchange is all latency.
_SMALLEST_BUCKET = 1 << 18


class GradientExchange:
    """A step calls `begin_pass` before each forward pass, and then `finish`, whatever happened.

    Afterwards each parameter's gradient is the sum of those that the processes found.
    """

    is_lockstep = False
    """Whether every pass has collectives, so that all processes must make as many. If one fails in
    the middle of such a pass, the network cannot be called again."""

    def begin_step(self, passes: int) -> None:
        """`passes` is how many this process is about to make."""

    def begin_pass(self, is_last: bool) -> None:
        pass

    def finish(self, loss: Tensor) -> Tensor:
        """Complete the step's collectives, and give the sum of the processes' losses.

        One whose passes failed takes part with what it has, so that no other is left waiting.
        """
        return loss

    def calling(self) -> contextlib.AbstractContextManager[None]:
        """Goes inside autocast, and around a forward pass."""
        return contextlib.nullcontext()

    def scoring(self) -> contextlib.AbstractContextManager[None]:
        """The same, around any number of passes without gradients."""
        return contextlib.nullcontext()


def after_backward(block: nn.Module, callback: Callable[[], None]) -> None:
    """Call back in each backward pass when the block's part is over, used weights or not.

    Autograd goes from the latest operation to the earliest, so it has left the block by the time
    that it reaches any of its inputs. It calls back for each of them.
    """

    def watch_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            for each in inputs:
                if isinstance(each, Tensor) and each.requires_grad:
                    each.register_hook(lambda _: callback())

    block.register_forward_pre_hook(watch_inputs)


def share_buffers(network: Network) -> None:
    """A mixer may change its buffers. Checkpoints hold those of rank 0, so all go on from them."""
    for block in network.block_modules():
        if buffers := dict(block.named_buffers()):
            stored = block.state_dict(keep_vars=True)
            copy_from_rank_zero(each for name, each in buffers.items() if name in stored)


@torch.no_grad()
def copy_from_rank_zero(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        shared = tensor.contiguous()
        dist.broadcast(shared, 0)
        tensor.copy_(shared)


class _Bucket:
    """The gradients of some parameters, side by side in one buffer for each type."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._buffers, self._places = list[Tensor](), dict[Tensor, Tensor]()
        by_type = sorted(parameters, key=lambda each: str(each.dtype))
        for _, members in itertools.groupby(by_type, lambda each: each.dtype):
            alike = list(members)
            sizes = [each.numel() for each in alike]
            self._buffers.append(buffer := alike[0].new_empty(sum(sizes)))
            for parameter, place in zip(alike, buffer.split(sizes), strict=True):
                self._places[parameter] = place.view(parameter.shape)

    @torch.no_grad()
    def collect(self) -> None:
        """Move the gradients in. Later passes then add to them here."""
        for parameter, place in self._places.items():
            if parameter.grad is None:
                parameter.grad = place.zero_()
            elif parameter.grad is not place:
                parameter.grad = place.copy_(parameter.grad)

    def start_sum(self) -> list[Any]:
        return [dist.all_reduce(buffer, async_op=True) for buffer in self._buffers]


class ReplicatedExchange(GradientExchange):
    """`--parallel ddp`: each process has the whole network, and gradients are summed in buckets.

    In the last pass, a bucket sets off as soon as the backward pass has left its blocks.

    torch's DistributedDataParallel cannot go on after a backward pass that failed, and it lays out
    its buckets anew after the first pass, which would round a resumed run's sums differently.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        # A mixer may draw its weights without torch, and processors may draw them differently.
        copy_from_rank_zero(network.parameters_in(Role.MATRIX, Role.VECTOR, Role.HEAD).values())
        share_buffers(network)
        unplaced = dict.fromkeys(each for each in network.parameters() if each.requires_grad)
        buckets: list[tuple[nn.Module, list[nn.Parameter]]] = []
        for block in network.block_modules():
            if not buckets or sum(each.numel() for each in buckets[-1][1]) >= _SMALLEST_BUCKET:
                buckets.append((block, []))
            for parameter in filter(unplaced.__contains__, block.parameters()):
                buckets[-1][1].append(parameter)
                del unplaced[parameter]
        # The embedding's gradient is the last to be complete, just after the first block's.
        last = [*unplaced, *(buckets.pop(0)[1] if buckets else ())]
        self._buckets = [*(_Bucket(each) for _, each in reversed(buckets)), _Bucket(last)]
        for count, (earliest_block, _) in enumerate(reversed(buckets), start=1):
            after_backward(earliest_block, functools.partial(self._advance, count))
        self._collected, self._is_last_pass, self._sums = 0, False, list[Any]()

    def begin_pass(self, is_last: bool) -> None:
        self._collected, self._is_last_pass = 0, is_last

    def _advance(self, count: int) -> None:
        while self._collected < count:
            bucket = self._buckets[self._collected]
            bucket.collect()
            if self._is_last_pass:
                self._sums += bucket.start_sum()
            self._collected += 1

    def finish(self, loss: Tensor) -> Tensor:
        if not self._is_last_pass:
            self.begin_pass(is_last=True)
        self._advance(len(self._buckets))
        self._sums.append(dist.all_reduce(loss, async_op=True))
        self._is_last_pass = False
        while self._sums:
            self._sums.pop(0).wait()
        share_buffers(self._network)
        return loss
