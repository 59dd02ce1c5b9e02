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
from fastweight._recall.compiled import number_of, numbered_spec
from fastweight._recall.lookup.cpu import check_evidence
from fastweight._recall.lookup.portable import Evidence
from fastweight._recall.spec import RecallSpec


def blend(embedding: Tensor, trust: Tensor, spec: RecallSpec, evidence: Evidence) -> Tensor:
    is_bfloat16 = compute_dtype(embedding) == torch.bfloat16
    return _blend(embedding, trust, *evidence[:3], number_of(spec), is_bfloat16)


def bind_blend(
    embedding: Tensor, trust: Tensor, spec: RecallSpec, evidence: Evidence
) -> tuple[Tensor, Callable[[], None]]:
    """The result, and a call that fills it for whatever `evidence` holds by then."""
    inputs, number = (embedding.contiguous(), trust.contiguous(), *evidence[:3]), number_of(spec)
    out = _fake_forward(*inputs, number, False)
    settings = _settings(number, out, embedding)
    return out, kernels.bind("recall_blend_forward", *settings, *inputs, out)


def _check(number: int, embedding: Tensor, trust: Tensor, *evidence: Tensor) -> tuple[int, ...]:
    """The shape of the result."""
    spec = numbered_spec(number)
    check("embedding", embedding, sizes("embedding", embedding, 2))
    check("trust", trust, (spec.feature_size,))
    check_evidence(spec, evidence[0].shape[:-1], *evidence)
    return *evidence[0].shape[:-1], embedding.shape[1] + spec.summary_size


def _settings(number: int, out: Tensor, embedding: Tensor) -> tuple[int, ...]:
    return number, out.dtype == torch.bfloat16, math.prod(out.shape[:-1]), *embedding.shape


def _fake_forward(*arguments: Any) -> Tensor:
    *inputs, number, is_bfloat16 = arguments
    return inputs[0].new_empty(_check(number, *inputs), dtype=ACTIVATION_TYPES[is_bfloat16])


def _run_forward(*arguments: Any) -> Tensor:
    out, inputs = _fake_forward(*arguments), [x.contiguous() for x in arguments[:-2]]
    settings = _settings(arguments[-2], out, inputs[0])
    kernels.call("recall_blend_forward", *settings, *inputs, out=(out,))
    return out


def _fake_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    embedding, trust, *evidence, grad, number = arguments
    check("grad", grad, _check(number, embedding, trust, *evidence), *ACTIVATION_TYPES)
    return embedding.new_zeros(embedding.shape), trust.new_empty(trust.shape)


def _run_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    grad_embedding, grad_trust = _fake_backward(*arguments)
    inputs = [x.contiguous() for x in arguments[:-1]]
    settings = _settings(arguments[-1], inputs[-1], grad_embedding)
    blocks = grad_trust.new_zeros(math.ceil(settings[2] / ROWS_IN_A_BLOCK), len(grad_trust))
    kernels.call("recall_blend_backward", *settings, *inputs, out=(grad_embedding, blocks))
    return grad_embedding, torch.sum(blocks, 0, out=grad_trust)


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, forward = arguments
        ctx.save_for_backward(*inputs[:4])
        ctx.number = inputs[-2]
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        return *_backward(*ctx.saved_tensors, grad, ctx.number), *[None] * 6


_INPUTS = "Tensor embedding, Tensor trust, Tensor candidates, Tensor hits"
_blend = define_differentiable(
    f"recall_blend({_INPUTS}, Tensor summary, int spec, bool is_bfloat16)",
    _run_forward,
    _fake_forward,
    _Blend,
    outputs=1,
)
_backward = define(
    f"recall_blend_backward({_INPUTS}, Tensor grad, int spec) -> (Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
