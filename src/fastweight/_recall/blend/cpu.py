"""What recall feeds into the network, by the kernels of csrc/recall_blend."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, sizes
from fastweight._ops.kernels import ACTIVATION_TYPES, ROWS_IN_A_BLOCK
from fastweight._ops.linear.portable import compute_dtype
from fastweight._ops.operators import define, define_differentiable
from fastweight._ops.second_derivatives import refuse_second_derivatives
from fastweight._recall.blend.portable import FEATURES
from fastweight._recall.lookup.cpu import check_evidence
from fastweight._recall.lookup.portable import SUMMARY, Evidence


def blend(embedding: Tensor, trust: Tensor, evidence: Evidence) -> Tensor:
    return _blend(embedding, trust, *evidence[:3], compute_dtype(embedding) == torch.bfloat16)


def bind_blend(
    embedding: Tensor, trust: Tensor, evidence: Evidence
) -> tuple[Tensor, Callable[[], None]]:
    """The result, and a call that fills it for whatever `evidence` holds by then."""
    inputs = (embedding.contiguous(), trust.contiguous(), *evidence[:3])
    out = _fake_forward(*inputs, False)
    return out, kernels.bind("recall_blend_forward", *_settings(out, embedding), *inputs, out)


def _check(embedding: Tensor, trust: Tensor, *evidence: Tensor) -> tuple[int, ...]:
    """The shape of the result."""
    check("embedding", embedding, sizes("embedding", embedding, 2))
    check("trust", trust, (FEATURES,))
    check_evidence(evidence[0].shape[:-1], *evidence)
    return *evidence[0].shape[:-1], embedding.shape[1] + SUMMARY


def _settings(out: Tensor, embedding: Tensor) -> tuple[int, ...]:
    return out.dtype == torch.bfloat16, math.prod(out.shape[:-1]), *embedding.shape


def _fake_forward(*arguments: Any) -> Tensor:
    *inputs, is_bfloat16 = arguments
    return inputs[0].new_empty(_check(*inputs), dtype=ACTIVATION_TYPES[is_bfloat16])


def _run_forward(*arguments: Any) -> Tensor:
    out, inputs = _fake_forward(*arguments), [x.contiguous() for x in arguments[:-1]]
    kernels.call("recall_blend_forward", *_settings(out, inputs[0]), *inputs, out=(out,))
    return out


def _fake_backward(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    embedding, trust, *evidence, grad = tensors
    check("grad", grad, _check(embedding, trust, *evidence), *ACTIVATION_TYPES)
    return embedding.new_zeros(embedding.shape), trust.new_empty(FEATURES)


def _run_backward(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    grad_embedding, grad_trust = _fake_backward(*tensors)
    settings, inputs = _settings(tensors[-1], grad_embedding), [x.contiguous() for x in tensors]
    blocks = grad_trust.new_zeros(math.ceil(settings[1] / ROWS_IN_A_BLOCK), FEATURES)
    kernels.call("recall_blend_backward", *settings, *inputs, out=(grad_embedding, blocks))
    return grad_embedding, torch.sum(blocks, 0, out=grad_trust)


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, forward = arguments
        ctx.save_for_backward(*inputs[:4])
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        return *_backward(*ctx.saved_tensors, grad), None, None, None, None, None


_INPUTS = "Tensor embedding, Tensor trust, Tensor candidates, Tensor hits"
_blend = define_differentiable(
    f"recall_blend({_INPUTS}, Tensor summary, bool is_bfloat16)",
    _run_forward,
    _fake_forward,
    _Blend,
    outputs=1,
)
_backward = define(
    f"recall_blend_backward({_INPUTS}, Tensor grad) -> (Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
