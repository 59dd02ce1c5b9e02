"""The two halves of an update: gather the gradient, then apply it if it is sound."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastweight._ops.transfers import Readback
from fastweight._optim.adamw import NamedOptimizer
from fastweight._optim.checks import check_number
from fastweight._optim.clipping import gradients_of, limit_norm, limit_values, norm_of
from fastweight._optim.loss_scaler import LossScaler, widened
from fastweight._optim.sharding import local

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class StepOutcome:
    applied: bool
    """False if the loss or the gradient was not finite, and so nothing was changed."""
    grad_norm: float
    """The global norm after unscaling and before clipping. May be infinite or NaN if skipped."""
    clipped: int
    """How many entries of an applied gradient were clipped by value."""


def accumulate_gradients(
    summed_loss: Callable[[Batch], Tensor],
    micro_batches: Iterable[Batch],
    tokens: float,
    scaler: LossScaler | None = None,
) -> Tensor:
    """Add the gradient of the mean loss per token to the parameters', and return that loss.

    `summed_loss` gives the sum, not the mean, over one micro-batch, and `tokens` counts the targets
    of them all. Every token then weighs the same, however the batch is cut.
    """
    check_number("The number of tokens in a batch", tokens, above=0)
    mean = torch.zeros(())
    for micro_batch in micro_batches:
        share = widened(summed_loss(micro_batch)) / tokens
        (scaler.scale(share) if scaler else share).backward()
        mean = mean + share.detach()
    return mean


def guarded_step(
    optimizer: Optimizer,
    scaler: LossScaler,
    *,
    loss: float | Tensor,
    clip_norm: float | None = None,
    clip_value: float | None = None,
) -> StepOutcome:
    """Unscale, clip by norm and then by value, step unless something is not finite, and clear.

    Ranks reach the same verdict if they pass the same `loss` and their gradients are synchronised
    or sharded.
    """
    norm, clipped = _unscale_and_clip(optimizer, scaler, clip_norm, clip_value)

    # The one wait for the device: the loss and the count are ready by the time it ends.
    grad_norm = norm.item()
    applied = math.isfinite(grad_norm) and math.isfinite(
        loss.item() if isinstance(loss, Tensor) else loss
    )
    outcome = StepOutcome(applied, grad_norm, int(clipped or 0) if applied else 0)
    if applied:
        optimizer.step()
    scaler.record(overflowed=not applied)
    optimizer.zero_grad()
    return outcome


def queue_guarded_step(
    optimizer: NamedOptimizer,
    scaler: LossScaler,
    *,
    loss: Tensor,
    clip_norm: float | None,
    clip_value: float | None,
) -> Callable[[], tuple[float, StepOutcome]]:
    """As `guarded_step`, but the device reaches the verdict, and the host does not wait for it.

    The result gives the loss and the outcome, and tells the scaler. Call it once.
    """
    norm, clipped = _unscale_and_clip(optimizer, scaler, clip_norm, clip_value)
    optimizer._is_skipped = ~(norm.isfinite() & loss.isfinite())
    optimizer.step()
    optimizer._is_skipped = None
    optimizer.zero_grad()
    readback = Readback(loss, norm, *([] if clipped is None else [clipped]))

    def read() -> tuple[float, StepOutcome]:
        value, grad_norm, *count = readback.values()
        applied = math.isfinite(grad_norm) and math.isfinite(value)
        scaler.record(overflowed=not applied)
        return value, StepOutcome(applied, grad_norm, int(sum(count)) if applied else 0)

    return read


def _unscale_and_clip(
    optimizer: Optimizer, scaler: LossScaler, clip_norm: float | None, clip_value: float | None
) -> tuple[Tensor, Tensor | None]:
    """The norm before clipping, and how many entries were clipped by value."""
    for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value)):
        if limit is not None:
            check_number(name, limit, above=0)
    gradients = gradients_of(each for group in optimizer.param_groups for each in group["params"])
    if gradients and scaler.factor != 1:
        with torch.no_grad():
            torch._foreach_mul_([local(gradient) for gradient in gradients], 1 / scaler.factor)
    norm = norm_of(gradients)
    if clip_norm is not None:
        limit_norm(gradients, norm, clip_norm)
    return norm, None if clip_value is None else limit_values(gradients, clip_value)
