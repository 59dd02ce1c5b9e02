"""The output head and its loss in plain PyTorch, a few rows of logits at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight._ops.linear.portable import compute_dtype
from fastweight._ops.second_derivatives import refuse_second_derivatives

IGNORED = -100
"""A target that has no loss."""

Product = Callable[[Tensor, Tensor], Tensor]


def logit_rows(vocab_size: int, device: torch.device, is_fused: bool = False) -> int:
    """How many rows of logits exist at once: a cache's worth on a CPU, enough to fill a GPU."""
    if is_fused:  # No copy is made of them, and each chunk costs the host up to a hundred launches.
        return min(8192, 4 * logit_rows(vocab_size, device))
    # A power of two, so that a batch leaves no small chunk over.
    return 1 << max(8, (21 if device.type == "cpu" else 26) - round(math.log2(vocab_size)))


def cross_entropy(logits: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
    """Each row's loss. `logits` is overwritten with their gradient if that is asked for."""
    scored = targets >= 0
    chosen = targets.clamp(min=0)[:, None]
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    losses = torch.where(scored, -log_probs.gather(1, chosen)[:, 0], 0.0)
    if with_gradient:
        probabilities = log_probs.exp_()
        probabilities.scatter_(1, chosen, probabilities.gather(1, chosen) - 1)
        logits.copy_(probabilities.mul_(scored[:, None]))
    return losses


class ChunkedLoss(NamedTuple):
    """The loop over `hidden` [rows, d], in its type, with the two steps that a form may replace."""

    matmul: Product
    cross_entropy: Callable[[Tensor, Tensor, bool], Tensor]
    is_fused: bool = False

    def chunks(
        self, hidden: Tensor, head: Tensor, targets: Tensor, with_gradient: bool
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Yield some rows, the head in their type, their losses and their logits' gradient."""
        size = logit_rows(head.shape[0], hidden.device, self.is_fused)
        hidden, head = hidden.contiguous(), head.to(hidden.dtype)
        for rows, wanted in zip(hidden.split(size), targets.split(size), strict=True):
            logits = self.matmul(rows, head.T)
            yield rows, head, self.cross_entropy(logits, wanted, with_gradient), logits

    def losses(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return torch.cat([losses for _, _, losses, _ in self.chunks(hidden, head, targets, False)])

    def sum_and_gradients(
        self, hidden: Tensor, head: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss is a scalar, so its gradients can be formed at once and only scaled later."""
        totals, grad_rows, grad_head = [], [], None
        for rows, weights, losses, grad_logits in self.chunks(hidden, head, targets, True):
            totals.append(losses.sum())
            grad_rows.append(self.matmul(grad_logits, weights))
            share = self.matmul(grad_logits.T, rows)
            grad_head = (
                share.to(head.dtype).contiguous() if grad_head is None else grad_head.add_(share)
            )
        assert grad_head is not None  # Even no rows make one chunk.
        if len(totals) == 1:  # A small model's whole batch, where copies would cost 1% of a step.
            return totals[0], grad_rows[0], grad_head
        return torch.stack(totals).sum(), torch.cat(grad_rows), grad_head


class LossWithGradients(torch.autograd.Function):
    """Its last argument turns the others into a loss, and the gradients of the first few."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        loss, *grads = arguments[-1](*arguments[:-1])
        ctx.save_for_backward(*grads)
        ctx.without_gradient = len(arguments) - len(grads)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        return *(each * grad for each in ctx.saved_tensors), *[None] * ctx.without_gradient


def as_rows(hidden: Tensor) -> Tensor:
    return hidden.flatten(0, -2).to(compute_dtype(hidden))


_PLAIN = ChunkedLoss(torch.mm, cross_entropy)


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor, form: ChunkedLoss = _PLAIN) -> Tensor:
    return LossWithGradients.apply(as_rows(hidden), head, targets.flatten(), form.sum_and_gradients)


@torch.no_grad()
def token_losses(
    hidden: Tensor, head: Tensor, targets: Tensor, form: ChunkedLoss = _PLAIN
) -> Tensor:
    return form.losses(as_rows(hidden), head, targets.flatten()).view(targets.shape)
