"""Valid arguments for every registered operator."""

import functools
import importlib
import pkgutil

import torch
import torch.nn.functional as F

from fastweight import _axiom, _ops, _recall
from fastweight._recall.compiled import number_of
from fastweight._recall.gate.portable import new_gate_weights
from fastweight._recall.spec import DEFAULT_SPEC as SPEC
from support.recall import some_evidence
from support.ttt_rule import rule_inputs

OPS = torch.ops.fastweight


@functools.cache
def registered():
    for package in (_ops, _recall, _axiom):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.ispkg:  # Each imports its operators. Other modules may need Triton.
                importlib.import_module(module.name)
    names = torch._C._dispatch_get_all_op_names()
    return {name.split("::")[1] for name in names if name.startswith("fastweight::")}


def _random(*shapes):
    return [torch.randn(shape) for shape in shapes]


def _like(tensors):
    return [torch.randn_like(x) for x in tensors]


def _add_norm(dtype):
    stream, branch, weight = _random((2, 5, 7), (2, 5, 7), (7,))
    inputs = [stream, branch.to(dtype), weight, 0.25, torch.tensor(5)]
    total, normed, inverse_rms = OPS.add_norm_forward(*inputs)
    return inputs, [total, weight, inverse_rms, *_like([total, normed]), *inputs[3:]]


def _mlp(dtype):
    inputs = [x.to(dtype) for x in _random((2, 5, 7), (9, 7), (6, 9))]
    out, hidden = OPS.mlp_forward(*inputs)
    return inputs, [*inputs, hidden, *_like([out])]


def _delta_mixer(dtype):
    projected, taps, bias, *state = _random(
        (3, 19, 260), (4, 192), (4,), (3, 3, 192), (3, 2, 32, 32)
    )
    inputs = [projected.to(dtype), taps, bias, torch.rand(3, 19) < 0.2, *state]
    *outputs, checkpoints = OPS.delta_mixer_forward(*inputs)
    return inputs, [*inputs[:-1], checkpoints, *_like(outputs)]


def _delta_rule(_):
    q, k, v = F.normalize(torch.randn(3, 2, 19, 3, 32), dim=-1)
    rate, forget = torch.rand(2, 2, 19, 3)
    inputs = [x.clone() for x in (q, k, v, rate, -forget, torch.randn(2, 3, 32, 32))]
    out, state, *saved = OPS.delta_rule_forward(*inputs)
    return inputs, [*inputs[:4], *saved, *_like([out, state])]


def _axiom_rule(_):
    qkv, state, params = _random((2, 5, 21), (2, 7, 7), (16,))
    gates = (0.1 * torch.rand(2, 5), 1 - 0.1 * torch.rand(2, 5))
    inputs = [qkv, *gates, state, params, torch.rand(2, 5) < 0.2]
    output, final, *saved = OPS.axiom_rule_forward(*inputs, 1e-5, True, False)
    backward = [*inputs, *saved, final, *_like([output, final]), 1e-5, True, True]
    return [*inputs, 1e-5, True, False], backward


def _convolution(_):
    x, taps, bias, history = _random((2, 5, 7), (4, 7), (7,), (2, 3, 7))
    inputs = [x, taps, bias, torch.rand(2, 5) < 0.2, history]
    return inputs, [*inputs, *_like([x, history])]


def _ttt_rule(_):
    inputs = rule_inputs(True, 2, 70, 3, 4, 5, 0.02)
    *outputs, _, checkpoints = OPS.ttt_rule_forward(*inputs)
    return inputs, [*inputs, checkpoints, *_like(outputs)]


def _head(dtype):
    hidden, head = _random((5, 7), (11, 7))
    return [hidden.to(dtype), head, torch.tensor([3, -100, 0, 10, 3])]


def _recall_blend(dtype):
    inputs = [*_random((11, 7), (SPEC.feature_size,)), *some_evidence(11, 20)[:3]]
    inputs += [number_of(SPEC), dtype == torch.bfloat16]
    return inputs, [*inputs[:4], *_like([OPS.recall_blend(*inputs)]), number_of(SPEC)]


def _gate(dtype):
    hidden, head = _random((20, 7), (11 + SPEC.gate_rows, 7))
    weights = new_gate_weights(SPEC, 11)
    weights += 0.1 * torch.randn_like(weights)
    return [
        hidden.to(dtype),
        head,
        weights,
        number_of(SPEC),
        -3.0,
        *some_evidence(11, 20),
        torch.randint(-1, 11, (20,)),
    ]


_WITH_BACKWARD = {
    "add_norm": _add_norm,
    "mlp": _mlp,
    "delta_mixer": _delta_mixer,
    "delta_rule": _delta_rule,
    "axiom_rule": _axiom_rule,
    "ttt_rule": _ttt_rule,
}
_OTHERS = {
    "convolution": lambda dtype: _convolution(dtype)[0],
    "convolution_backward": lambda dtype: _convolution(dtype)[1],
    "head_loss": _head,
    "head_loss_forward": _head,
    "token_losses": _head,
    "recall_blend": lambda dtype: _recall_blend(dtype)[0],
    "recall_blend_backward": lambda dtype: _recall_blend(dtype)[1],
    "gated_loss": _gate,
    "gated_loss_forward": _gate,
    "gated_token_losses": _gate,
    "gated_log_probs": lambda dtype: _gate(dtype)[:-1],
    # Large enough to leave torch, in the layout for which oneDNN's result is transposed.
    "matmul": lambda _: [torch.randn(160, 200).T, torch.randn(160, 140)],
    "linear": lambda _: _random((2, 140, 160), (100, 160)),
    "linear_backward": lambda _: _random((2, 140, 160), (100, 160), (2, 140, 100)),
    "orthogonalise": lambda _: [_random((5, 7), (9, 4))],
}
DIFFERENTIABLE = [
    *_WITH_BACKWARD,
    "convolution",
    "head_loss",
    "linear",
    "recall_blend",
    "gated_loss",
]
COVERED = [
    *(name + suffix for name in _WITH_BACKWARD for suffix in ("", "_forward", "_backward")),
    *_OTHERS,
]


def arguments_of(name, dtype=torch.float32):
    """`dtype` is that of the activations, for an operator that has a choice."""
    registered()
    torch.manual_seed(0)
    if name in _OTHERS:
        return _OTHERS[name](dtype)
    forward, backward = _WITH_BACKWARD[name.removesuffix("_forward").removesuffix("_backward")](
        dtype
    )
    return backward if name.endswith("_backward") else forward
