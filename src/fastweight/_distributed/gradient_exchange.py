"""What a step asks of the way in which processes share a network. For one process it is trivial."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastweight._model.network import Network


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
