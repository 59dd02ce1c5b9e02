"""Axiom's update rule on the CPU, by the kernels of csrc/axiom.cpp."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweight._ops import kernels
from fastweight._ops.axiom.inner import Inner

# The layout of what the forward kernel leaves for the backward one: see csrc/axiom_*.h.
TRACE_ROWS = 4
ROW_MULTIPLE = 16


def axiom_rule(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, resets: Tensor, inner: Inner
) -> tuple[Tensor, Tensor]:
    """See `dispatch.axiom_rule`, which checks the shapes and types that the kernels trust."""
    learner = torch.cat([inner.gain, inner.bias, inner.sharpness[None], inner.threshold[None]])
    inputs = [x if x is None else x.contiguous() for x in (qkv, rate, keep, state, learner)]
    traced = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    return _Rule.apply(*inputs, resets.contiguous(), inner, traced)


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        rate: Tensor,
        keep: Tensor | None,
        state: Tensor,
        learner: Tensor,
        resets: Tensor,
        inner: Inner,
        traced: bool,
    ) -> tuple[Tensor, Tensor]:
        (batch, length), d = rate.shape, state.shape[-1]
        padded = -(-d // ROW_MULTIPLE) * ROW_MULTIPLE
        output, final = qkv.new_empty(batch, length, d), torch.empty_like(state)
        trace = qkv.new_empty(batch, length, TRACE_ROWS, padded) if traced else None
        clamped = torch.empty_like(resets) if traced else None
        ctx.settings = (batch, length, d, float(inner.eps), inner.stabilize)
        ctx.cut_gradient = inner.cut_gradient
        tensors = (qkv, rate, keep, state, learner, resets, trace, clamped, final)
        kernels.call("axiom_forward", *ctx.settings, *tensors, output)
        ctx.save_for_backward(*tensors)
        if inner.cut_gradient:
            ctx.mark_non_differentiable(final)
        return output, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        qkv, rate, keep, state, learner = tensors[:5]
        d_qkv, d_rate = torch.empty_like(qkv), torch.empty_like(rate)
        d_keep = None if keep is None else torch.empty_like(keep)
        through_state = ctx.needs_input_grad[3] and not ctx.cut_gradient
        d_state = torch.empty_like(state) if through_state else None
        # One row per sequence, so that the sum does not depend on which thread finished first.
        d_learner = learner.new_empty(len(qkv), len(learner))
        incoming = d_output.contiguous(), None if ctx.cut_gradient else d_final.contiguous()
        outgoing = d_qkv, d_rate, d_keep, d_state, d_learner
        kernels.call("axiom_backward", *ctx.settings, *tensors, *incoming, *outgoing)
        return d_qkv, d_rate, d_keep, d_state, d_learner.sum(0), None, None, None
