"""The rule of TTT-Linear and TTT-MLP by csrc/ttt_rule. portable.py gives the shapes."""

from typing import Any

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, dense, empty_like, sizes
from fastweight._ops.operators import define, define_differentiable
from fastweight._ops.second_derivatives import differentiable_gradients
from fastweight._ops.ttt_rule.portable import checkpoint_interval, dual_form, layer_shapes

_INPUT_COUNT = 12


def check_learned(
    scales: Tensor, norm_weight: Tensor, norm_bias: Tensor, initial: Tensor
) -> tuple[int, int, int, int]:
    """The number of heads, their size, their hidden units (0 for none) and the mini-batch size."""
    (span,), (heads, size) = sizes("scales", scales, 1), sizes("norm_weight", norm_weight, 2)
    if span == 0 or size == 0 or size % 2:
        raise InputError("A mini-batch must have a token, and a head an even size.")
    shapes = layer_shapes(size, sizes("initial", initial, 2)[1])
    check("scales", scales, (span,))
    check("norm_weight", norm_weight, (heads, size))
    check("norm_bias", norm_bias, (heads, size))
    check("initial", initial, (heads, sum(rows * columns for rows, columns in shapes)))
    return heads, size, shapes[0][1] if len(shapes) == 2 else 0, span


def check_state(
    batch: int, initial: Tensor, weights: Tensor, gradient_sum: Tensor, position: Tensor
) -> None:
    check("the fast weights", weights, (batch, *initial.shape))
    check("the gradient sum", gradient_sum, (batch, *initial.shape))
    check("the position", position, (batch,), torch.int64)


def _check_inputs(*inputs: Any) -> tuple[int, ...]:
    """The sizes that the kernels take, of which the last is the tokens between checkpoints."""
    q, k, v, rate, *learned, resets = inputs[:-3]
    heads, size, hidden, span = check_learned(*learned)
    batch, length, _, _ = sizes("q", q, 4)
    if length == 0:
        raise InputError("The input must have at least one token.")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check(name, tensor, (batch, length, heads, size))
    check("rate", rate, (batch, length, heads))
    check("resets", resets, (batch, length), torch.bool)
    if len({each is None for each in inputs[-3:]}) > 1:
        raise InputError("Give all the parts of the state, or none.")
    if inputs[-1] is not None:
        check_state(batch, learned[-1], *inputs[-3:])
    return batch, length, heads, size, hidden, span, span * checkpoint_interval(span)


def _checkpoints_shape(settings: tuple[int, ...], initial: Tensor) -> tuple[int, ...]:
    batch, length, heads, *_, interval = settings
    return batch, heads, (length - 1) // interval, initial.shape[1]


def _allocate(settings: tuple[int, ...], *inputs: Any) -> tuple[Tensor, ...]:
    """The output and the three parts of the state, then the checkpoints."""
    q, initial = inputs[0], inputs[7]
    weights = q.new_empty(q.shape[0], *initial.shape)
    position = q.new_empty(q.shape[0], dtype=torch.int64)
    checkpoints = q.new_empty(_checkpoints_shape(settings, initial))
    return empty_like(q), weights, empty_like(weights), position, checkpoints


def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    return _allocate(_check_inputs(*inputs), *inputs)


def _run_forward(*inputs: Any, saves: bool = True) -> tuple[Tensor, ...]:
    settings = _check_inputs(*inputs)
    if not saves:  # An interval as long as the input leaves no checkpoint.
        settings = *settings[:-1], settings[1]
    results = _allocate(settings, *inputs)
    kernels.call("ttt_rule_forward", *settings, *dense(*inputs), out=results)
    return results if saves else results[:-1]


def _fake_backward(*tensors: Any) -> tuple[Tensor, ...]:
    """The gradients of all the floats. Those of a state that was not given are empty."""
    inputs, (checkpoints, grad_out, *grad_state) = tensors[:_INPUT_COUNT], tensors[_INPUT_COUNT:]
    settings, q, initial = _check_inputs(*inputs), inputs[0], inputs[7]
    check("checkpoints", checkpoints, _checkpoints_shape(settings, initial))
    check("grad_out", grad_out, q.shape)
    for grad in grad_state:
        if grad is not None:
            check("the state's gradient", grad, (q.shape[0], *initial.shape))
    state = (q.new_empty(0) if x is None else empty_like(x) for x in inputs[9:11])
    return *map(empty_like, inputs[:8]), *state


def _run_backward(*tensors: Any) -> tuple[Tensor, ...]:
    grads, settings = _fake_backward(*tensors), _check_inputs(*tensors[:_INPUT_COUNT])
    batch, _, heads, *_ = settings
    # One row per sequence and head, so that the sums do not depend on which thread finished first.
    rows = [x.new_empty(batch, heads, x.shape[-1]) for x in grads[4:8]]
    outputs = (*grads[:4], *rows, *grads[8:])
    kernels.call("ttt_rule_backward", *settings, *dense(*tensors), out=outputs)
    torch.sum(rows[0], (0, 1), out=grads[4])
    for each, total in zip(rows[1:], grads[5:8], strict=True):
        torch.sum(each, 0, out=total)
    return grads


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *inputs, forward = arguments
        *outputs, checkpoints = forward(*inputs)
        ctx.save_for_backward(*inputs, checkpoints)
        # Training drops the state, and zeros for its gradient would cost a mini-batch's work.
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, *grad_state: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grad_out = torch.zeros_like(saved[0]) if grad_out is None else grad_out
        if torch.is_grad_enabled():
            return *differentiable_gradients(dual_form, saved[:-1], (grad_out, *grad_state)), None
        *grads, weights, gradient_sum = _backward(*saved, grad_out, *grad_state[:2])
        state = (None, None) if saved[9] is None else (weights, gradient_sum)
        return *grads, None, *state, None, None


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor rate, Tensor scales, Tensor norm_weight, "
    "Tensor norm_bias, Tensor initial, Tensor resets, Tensor? weights, Tensor? gradient_sum, "
    "Tensor? position"
)
ttt_rule = define_differentiable(
    f"ttt_rule({_INPUTS})",
    _run_forward,
    _fake_forward,
    _Rule,
    outputs=4,
    saved=1,
    inference=lambda *inputs: _run_forward(*inputs, saves=False),
)
_backward = define(
    f"ttt_rule_backward({_INPUTS}, Tensor checkpoints, Tensor grad_out, Tensor? grad_weights, "
    f"Tensor? grad_gradient_sum) -> ({', '.join(['Tensor'] * 10)})",
    _run_backward,
    _fake_backward,
)
