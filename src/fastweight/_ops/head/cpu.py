"""The output head and its loss, with the cross-entropy kernel of csrc/head."""

import torch
from torch import Tensor

from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.head.portable import ChunkedLoss, LossWithGradients, as_rows
from fastweight._ops.kernels import ACTIVATION_TYPES
from fastweight._ops.linear.cpu import multiply
from fastweight._ops.operators import define, define_differentiable

_TARGET_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint16, torch.uint8)


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return _head_loss(as_rows(hidden), head, targets.flatten())


def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    losses = _token_losses(as_rows(hidden.detach()), head.detach(), targets.flatten())
    return losses.view(targets.shape)


def _cross_entropy(logits: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
    losses = logits.new_empty(logits.shape[0], dtype=torch.float32)
    settings = (logits.dtype == torch.bfloat16, *logits.shape, with_gradient)
    kernels.call("cross_entropy", *settings, targets.long().contiguous(), logits, out=(losses,))
    return losses


_LOSS = ChunkedLoss(multiply, _cross_entropy)


def _check(hidden: Tensor, head: Tensor, targets: Tensor) -> None:
    (rows, size), (vocab_size, _) = sizes("hidden", hidden, 2), sizes("head", head, 2)
    check("hidden", hidden, (rows, size), *ACTIVATION_TYPES)
    check("head", head, (vocab_size, size))
    check("targets", targets, (rows,), *_TARGET_TYPES)


def _fake_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    _check(hidden, head, targets)
    return head.new_empty(targets.shape)


def _run_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    _check(hidden, head, targets)
    return _LOSS.losses(hidden, head, targets)


def _fake_forward(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    _check(hidden, head, targets)
    return head.new_empty(()), empty_like(hidden), empty_like(head)


def _run_forward(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    _check(hidden, head, targets)
    return _LOSS.sum_and_gradients(hidden, head, targets)


_ARGUMENTS = "(Tensor hidden, Tensor head, Tensor targets)"
_head_loss = define_differentiable(
    f"head_loss{_ARGUMENTS}", _run_forward, _fake_forward, LossWithGradients, outputs=1, saved=2
)
_token_losses = define(f"token_losses{_ARGUMENTS} -> Tensor", _run_losses, _fake_losses)
