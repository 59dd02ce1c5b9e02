"""Axiom's update rule by the kernels of csrc/axiom.

The operators take the inner learner as one vector, `params`: its gain, bias, sharpness, threshold.
"""

from typing import Any

import torch
from torch import Tensor

from fastweight._axiom.rule.reference import Inner
from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, dense, sizes
from fastweight._ops.operators import define, define_differentiable
from fastweight._ops.second_derivatives import refuse_second_derivatives

_SAVED_ROWS = 4  # kSavedRows in csrc/axiom/token.h
_ROW_MULTIPLE = 16  # `padded` in csrc/axiom/matrix.h


def axiom_rule(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, resets: Tensor, inner: Inner
) -> tuple[Tensor, Tensor]:
    params = torch.cat([inner.gain, inner.bias, inner.sharpness[None], inner.threshold[None]])
    # Made contiguous out here, the copies serve the backward pass too.
    inputs = dense(qkv, rate, keep, state, params, resets)
    return _axiom_rule(*inputs, float(inner.eps), inner.stabilize, inner.cut_gradient)


def _check(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, params: Tensor, resets: Tensor
) -> tuple[int, int, int]:
    """The batch size, the length and the width."""
    (batch, length), d = sizes("rate", rate, 2), sizes("state", state, 3)[2]
    if length == 0 or d == 0:
        raise InputError("Axiom's rule needs at least one token, and a width of at least 1.")
    check("qkv", qkv, (batch, length, 3 * d))
    check("rate", rate, (batch, length))
    if keep is not None:
        check("keep", keep, (batch, length))
    check("state", state, (batch, d, d))
    check("params", params, (2 * d + 2,))
    check("resets", resets, (batch, length), torch.bool)
    return batch, length, d


def _saved_shape(batch: int, length: int, d: int) -> tuple[int, ...]:
    return batch, length, _SAVED_ROWS, (d + _ROW_MULTIPLE - 1) // _ROW_MULTIPLE * _ROW_MULTIPLE


def _fake_forward(*arguments: Any, saves: bool = True) -> tuple[Tensor, ...]:
    """The output and the last state, then each token's saved vectors and whether it clamped."""
    batch, length, d = _check(*arguments[:6])
    qkv = arguments[0]
    results = (qkv.new_empty(batch, length, d), qkv.new_empty(batch, d, d))
    if not saves:
        return results
    saved = qkv.new_empty(_saved_shape(batch, length, d))
    return *results, saved, qkv.new_empty(batch, length, dtype=torch.bool)


def _run_forward(*arguments: Any, saves: bool = True) -> tuple[Tensor, ...]:
    output, final, *saved = results = _fake_forward(*arguments, saves=saves)
    *inputs, eps, stabilize, _ = arguments
    tensors = (*dense(*inputs), *(saved or (None, None)), final, output)
    kernels.call("axiom_forward", *output.shape, eps, stabilize, *tensors)
    return results


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of qkv, rate, keep, state and params. One that does not exist is empty."""
    *inputs, saved, clamped, final, grad_output, grad_final, _, _, with_state = arguments
    batch, length, d = _check(*inputs)
    qkv, rate, keep, state, params, _ = inputs
    check("saved", saved, _saved_shape(batch, length, d))
    check("clamped", clamped, (batch, length), torch.bool)
    check("final", final, state.shape)
    check("grad_output", grad_output, (batch, length, d))
    if grad_final is not None:
        check("grad_final", grad_final, state.shape)
    wanted = (qkv, rate, keep, state if with_state else None, params)
    return tuple(qkv.new_empty(0 if x is None else x.shape) for x in wanted)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    qkv, rate, keep, state, params = grads = _fake_backward(*arguments)
    *inputs, eps, stabilize, _ = arguments
    # One row per sequence, so that the sum does not depend on which thread finished first.
    params_rows = params.new_empty(len(qkv), len(params))
    outputs = (qkv, rate, *(x if x.numel() else None for x in (keep, state)), params_rows)
    settings = (*rate.shape, qkv.shape[2] // 3, eps, stabilize)
    kernels.call("axiom_backward", *settings, *dense(*inputs), *outputs)
    torch.sum(params_rows, 0, out=params)
    return grads


class _AxiomRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, forward = arguments
        output, final, *saved = forward(*inputs)
        *tensors, ctx.eps, ctx.stabilize, ctx.cut_gradient = inputs
        ctx.save_for_backward(*tensors, *saved, final)
        if ctx.cut_gradient:
            ctx.mark_non_differentiable(final)
        return output, final

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_final: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        with_state = ctx.needs_input_grad[3] and not ctx.cut_gradient
        upstream = (grad_output, None if ctx.cut_gradient else grad_final)
        settings = (ctx.eps, ctx.stabilize, with_state)
        qkv, rate, keep, state, params = _backward(*ctx.saved_tensors, *upstream, *settings)
        keep, state = keep if ctx.needs_input_grad[2] else None, state if with_state else None
        return qkv, rate, keep, state, params, None, None, None, None, None


_INPUTS = "Tensor qkv, Tensor rate, Tensor? keep, Tensor state, Tensor params, Tensor resets"
_axiom_rule = define_differentiable(
    f"axiom_rule({_INPUTS}, float eps, bool stabilize, bool cut_gradient)",
    _run_forward,
    _fake_forward,
    _AxiomRule,
    outputs=2,
    saved=2,
    inference=lambda *arguments: _run_forward(*arguments, saves=False),
)
_backward = define(
    f"axiom_rule_backward({_INPUTS}, Tensor saved, Tensor clamped, Tensor final, "
    "Tensor grad_output, Tensor? grad_final, float eps, bool stabilize, bool with_state) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
