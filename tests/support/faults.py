"""Faults in the middle of a training pass, whether that is fused or goes through autograd."""

import contextlib
from unittest import mock

import torch

from fastweight._model.fused_pass import StackLoss
from fastweight._model.kernel_check import drop_faulty_kernels
from fastweight._model.ttt_network import TTTNetwork
from fastweight._recall.gate import gated_loss


@contextlib.contextmanager
def in_each_pass(fault):
    """Calls `fault(hidden, targets)` before the loss, which is multiplied by any result.

    A hook on `hidden` runs once some of the weights have their gradients.
    """
    drop_faulty_kernels()  # Its passes come once in a process, and must not meet the fault.
    fused = StackLoss.__call__

    def through_autograd(hidden, *rest):
        factor = fault(hidden, rest[-1]) or 1
        return factor * gated_loss(hidden, *rest)

    def through_kernel(kernel, tokens, targets, *rest):
        stand_in = torch.ones(*tokens.shape, 1, requires_grad=True)
        factor = fault(stand_in, targets) or 1
        loss = fused(kernel, tokens, targets, *rest)
        (factor * stand_in.sum()).backward()
        torch._foreach_mul_(kernel._gradients, stand_in.grad.max())
        return factor * loss

    with (
        mock.patch("fastweight._model.ttt_network.gated_loss", through_autograd),
        mock.patch.object(StackLoss, "__call__", through_kernel),
    ):
        yield


def without_fused_pass():
    return mock.patch.object(TTTNetwork, "fused_pass", return_value=None)
