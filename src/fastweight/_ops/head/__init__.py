"""The output head and its loss, a few rows at a time, so that the full logits never exist."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastweight._ops import native
from fastweight._ops.linear import compute_dtype, matmul

IGNORED = -100
"""A target that has no loss."""


def logit_rows(vocab_size: int, device: torch.device) -> int:
    """How many rows of logits exist at once: a cache's worth on a CPU, enough to fill a GPU."""
    return max(256, (1 << 21 if device.type == "cpu" else 1 << 26) // vocab_size)


def _portable_cross_entropy(logits: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
    scored = targets >= 0
    chosen = targets.clamp(min=0)[:, None]
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    losses = torch.where(scored, -log_probs.gather(1, chosen)[:, 0], 0.0)
    if with_gradient:
        probabilities = log_probs.exp_()
        probabilities.scatter_(1, chosen, probabilities.gather(1, chosen) - 1)
        logits.copy_(probabilities.mul_(scored[:, None]))
    return losses


def _chunks(
    hidden: Tensor, head: Tensor, targets: Tensor, with_gradient: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Yield some rows, the head in their type, their losses and the gradient of their logits."""
    is_native = native.handles(hidden, head)
    cross_entropy = native.cross_entropy if is_native else _portable_cross_entropy
    dtype, size = compute_dtype(hidden), logit_rows(len(head), hidden.device)
    hidden, head = hidden.to(dtype).contiguous(), head.to(dtype)
    for rows, wanted in zip(hidden.split(size), targets.split(size), strict=True):
        logits = matmul(rows, head.T)
        yield rows, head, cross_entropy(logits, wanted, with_gradient), logits


class _HeadLoss(torch.autograd.Function):
    """The loss is a scalar, so its gradients can be formed at once and only scaled later."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        totals, grad_rows, grad_head = [], [], torch.zeros_like(head)
        for rows, weights, losses, grad_logits in _chunks(hidden, head, targets, True):
            totals.append(losses.sum())
            grad_rows.append(matmul(grad_logits, weights))
            grad_head += matmul(grad_logits.T, rows)
        ctx.save_for_backward(torch.cat(grad_rows), grad_head)
        return torch.stack(totals).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_hidden, grad_head = ctx.saved_tensors
        return grad_hidden * grad, grad_head * grad, None


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of `hidden` [..., d] against `targets` [...]."""
    return _HeadLoss.apply(hidden.flatten(0, -2), head, targets.flatten())


@torch.no_grad()
def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Each target's cross-entropy, in the shape of `targets` and without a gradient."""
    chunks = _chunks(hidden.flatten(0, -2), head, targets.flatten(), False)
    return torch.cat([losses for _, _, losses, _ in chunks]).view(targets.shape)
