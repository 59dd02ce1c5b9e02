"""The delta mixer by the kernels of csrc/delta_mixer. portable.py gives the shapes."""

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.delta_mixer import portable
from fastweight._ops.delta_mixer.portable import HEAD_SIZE, TAPS, Results
from fastweight._ops.delta_rule.cpu import checkpoints_shape
from fastweight._ops.kernels import ACTIVATION_TYPES
from fastweight._ops.operators import define, define_differentiable
from fastweight._ops.second_derivatives import saving_rule


def mix(projected: Tensor, taps: Tensor, gate_bias: Tensor, *rest: Tensor) -> Results:
    return _mix(projected, taps, gate_bias.float(), *rest)


def check_inputs(
    *inputs: Tensor, types: tuple[torch.dtype, ...] = ACTIVATION_TYPES
) -> tuple[int, int, int]:
    """The batch size, the length and the number of heads."""
    projected, taps, gate_bias, resets, history, state = inputs
    batch, length, _ = sizes("projected", projected, 3)
    heads = sizes("gate_bias", gate_bias, 1)[0] // 2
    width = heads * HEAD_SIZE
    if length == 0:
        raise InputError("The input must have at least one token.")
    check("gate_bias", gate_bias, (2 * heads,))
    check("projected", projected, (batch, length, 4 * width + 2 * heads), *types)
    check("taps", taps, (TAPS, 3 * width))
    check("resets", resets, (batch, length), torch.bool)
    check("the history", history, (batch, TAPS - 1, 3 * width))
    check("the fast weights", state, (batch, heads, HEAD_SIZE, HEAD_SIZE))
    return batch, length, heads


def _fake_forward(*inputs: Tensor, saves: bool = True) -> tuple[Tensor, ...]:
    """The output, the last history and the last state, then the checkpoints."""
    batch, length, heads = check_inputs(*inputs)
    projected, *_, history, state = inputs
    out = projected.new_empty(batch, length, heads * HEAD_SIZE)
    results = (out, empty_like(history), empty_like(state))
    if not saves:
        return results
    return *results, state.new_empty(checkpoints_shape(batch, length, heads, HEAD_SIZE))


def _settings(projected: Tensor, state: Tensor) -> tuple[int, ...]:
    batch, length, _ = projected.shape
    return projected.dtype == torch.bfloat16, batch, length, state.shape[1]


def _run_forward(*inputs: Tensor, saves: bool = True) -> tuple[Tensor, ...]:
    results = _fake_forward(*inputs, saves=saves)
    settings, dense = _settings(inputs[0], inputs[-1]), [x.contiguous() for x in inputs]
    kernels.call("mixer_forward", *settings, *dense, out=results if saves else (*results, None))
    return results


def _fake_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The gradients of all the inputs but `resets`."""
    *inputs, checkpoints, grad_out, grad_history, grad_state = tensors
    batch, length, heads = check_inputs(*inputs, grad_state)
    check("checkpoints", checkpoints, checkpoints_shape(batch, length, heads, HEAD_SIZE))
    check("grad_out", grad_out, (batch, length, heads * HEAD_SIZE), inputs[0].dtype)
    check("grad_history", grad_history, inputs[-1].shape)
    return tuple(empty_like(x) for x in (*inputs[:3], grad_history, grad_state))


def _run_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    projected, taps, gate_bias, history, state = grads = _fake_backward(*tensors)
    history.copy_(tensors[-2])
    state.copy_(tensors[-1])
    # One row per sequence, so that the sums do not depend on which thread finished first.
    taps_rows, bias_rows = (x.new_empty(projected.shape[0], *x.shape) for x in (taps, gate_bias))
    inputs = [x.contiguous() for x in tensors[:-2]]
    outputs = (history, state, projected, taps_rows, bias_rows)
    kernels.call("mixer_backward", *_settings(projected, state), *inputs, out=outputs)
    torch.sum(taps_rows, 0, out=taps)
    torch.sum(bias_rows, 0, out=gate_bias)
    return grads


_INPUTS = "Tensor projected, Tensor taps, Tensor gate_bias, Tensor resets, Tensor history"
_backward = define(
    f"delta_mixer_backward({_INPUTS}, Tensor checkpoints, Tensor grad_out, Tensor grad_history, "
    "Tensor grad_state) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
_mix = define_differentiable(
    f"delta_mixer({_INPUTS}, Tensor state)",
    _run_forward,
    _fake_forward,
    saving_rule(_backward, reads=5, outputs=3, definition=portable.mix),
    outputs=3,
    saved=1,
    inference=lambda *inputs: _run_forward(*inputs, saves=False),
)
