"""Backward passes. Under `create_graph` one goes by the portable form, or refuses.

Torch's `once_differentiable` is no guard: `autograd.grad` goes round the error that it plants, and
gives a wrong result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastweight._ops.linear.portable import without_autocast

_Form = Callable[..., Any]


def differentiable_gradients(
    definition: _Form, inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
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


def saving_rule(
    backward: _Form, *, reads: int, outputs: int, definition: _Form | None = None
) -> type[torch.autograd.Function]:
    """The usual autograd rule of an operator that takes only tensors.

    `backward` gets the first `reads` inputs, the saved tensors and the outputs' gradients. It gives
    a gradient for each floating input. Without a `definition`, second derivatives are refused.
    """

    class NativeRule(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            *inputs, forward = arguments
            results, ctx.input_count = forward(*inputs), len(inputs)
            ctx.save_for_backward(*inputs, *results[outputs:])
            return results[:outputs] if outputs > 1 else results[0]

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            tensors = ctx.saved_tensors
            inputs, saved = tensors[: ctx.input_count], tensors[ctx.input_count :]
            if definition and torch.is_grad_enabled():
                return *differentiable_gradients(definition, inputs, grads), None
            refuse_second_derivatives()
            found = iter(backward(*inputs[:reads], *saved, *grads))
            return *(next(found) if x.is_floating_point() else None for x in inputs), None

    return NativeRule
