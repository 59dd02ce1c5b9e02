"""What a backward pass does under `create_graph`: go by the portable form, or refuse.

Torch's `once_differentiable` is no guard: `autograd.grad` goes round the error that it plants, and
gives a wrong result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastweight._ops.linear.portable import without_autocast


def differentiable_gradients(
    definition: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """A backward pass by the portable form, for when its own derivatives are wanted."""
    # Views keep apart the gradients of inputs that are one tensor, or are computed from each other.
    inputs = [x if x is None else x.view_as(x) for x in inputs]
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    with without_autocast(wanted[0]):
        pairs = zip(definition(*inputs), grads, strict=True)
        used = [(y, grad) for y, grad in pairs if grad is not None and y.requires_grad]
        outputs, upstream = zip(*used, strict=True)
        found = iter(
            torch.autograd.grad(outputs, wanted, upstream, create_graph=True, allow_unused=True)
        )
    return tuple(next(found) if x is not None and x.requires_grad else None for x in inputs)


def refuse_second_derivatives() -> None:
    """Opens the backward pass of an operation that only the trainer's own networks use."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "This operation has no second derivatives, so it cannot take create_graph=True. The "
            "layers of fastweight.nn can."
        )
