"""Second derivatives for an operator whose kernels give only the first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastweight._ops.linear import without_autocast
from fastweight._ops.operators import Operator


def differentiable_gradients(
    definition: Operator, inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """A backward pass by the portable form, for when its own derivatives are wanted."""
    # Views keep apart the gradients of inputs that are one tensor.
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
