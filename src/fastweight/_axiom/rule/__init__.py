"""Runs Axiom's update rule in the fastest form that the device has."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from fastweight._axiom.rule import cpu, portable, reference
from fastweight._axiom.rule.reference import Inner
from fastweight._errors import InputError
from fastweight._ops.forms import Forms
from fastweight._ops.kernels import constant_when_compiled
from fastweight._ops.linear import without_autocast
from fastweight._ops.triton_support import agrees, has_triton

__all__ = ["Backend", "Inner", "axiom_rule", "runs_on_card"]

Backend = Literal["native", "portable", "reference"]


def runs_on_card(device: torch.device) -> bool:
    """Whether the Triton kernels can run on this GPU, and pass their check at a usual width."""
    return device.type == "cuda" and has_triton(device) and _is_sound(device, 128, False, False)


@constant_when_compiled
def _is_sound(device: torch.device, d: int, is_gated: bool, is_cut: bool) -> bool:
    return _check_on_card(device, d, is_gated, is_cut)


@functools.cache
def _check_on_card(device: torch.device, d: int, is_gated: bool, is_cut: bool) -> bool:
    """Triton compiles anew for each of these, so each gets its own check."""

    def example(random: Callable[..., Tensor]) -> list[Any]:
        rate, keep = 0.1 * random(2, 40).sigmoid(), (random(2, 40) + 3).sigmoid()
        tokens = d**-0.5 * random(2, 40, 3 * d), rate, keep if is_gated else None
        learner = random(d), random(d), torch.tensor(0.1), torch.tensor(d**0.5)
        return [*tokens, random(2, d, d), random(2, 40) > 2, *learner]

    def output_of(form: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
        def output(qkv: Tensor, rate: Tensor, keep: Any, state: Tensor, *rest: Any) -> Tensor:
            inner = Inner._make([*rest[1:], 1e-6, False, is_cut])
            # A cut gradient does not reach the first state, but the check wants one for each input.
            return form(qkv, rate, keep, state, rest[0], inner)[0] + state.mean()

        return output

    forms = output_of(_with_triton), output_of(portable.axiom_rule)
    return agrees("Axiom", *forms, example, device, with_gradients=True)


def _with_triton(*inputs: Any) -> tuple[Tensor, Tensor]:
    from fastweight._axiom.rule import cuda

    return cuda.axiom_rule(*inputs)


def _on_cuda(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, resets: Tensor, inner: Inner
) -> tuple[Tensor, Tensor]:
    is_sound = _is_sound(qkv.device, state.shape[-1], keep is not None, inner.cut_gradient)
    form = _with_triton if is_sound else portable.axiom_rule
    return form(qkv, rate, keep, state, resets, inner)


_FORMS = Forms(portable.axiom_rule, cpu.axiom_rule, _on_cuda, reference.axiom_rule)


def axiom_rule(
    qkv: Tensor,
    rate: Tensor,
    keep: Tensor | None,
    state: Tensor,
    resets: Tensor,
    inner: Inner,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Update the fast weights on each token, then read them. reference.py is the definition.

    Args:
        qkv: [B, T, 3d], queries, keys and values side by side.
        rate: [B, T], the inner rate η before the factor that depends on the error.
        keep: [B, T], the forget gate in (0, 1], or None for the ungated update.
        state: [B, d, d], the fast weights before the first token. It is not modified.
        resets: [B, T], true where the state becomes the identity just before the token.

    Returns the layer's output [B, T, d] and the last state, in float32 unless `qkv` is float64.
    """
    _check_shapes(qkv, rate, keep, state, resets, inner)
    dtype = torch.promote_types(qkv.dtype, torch.float32)
    qkv, rate, state, gain, bias, sharpness, threshold = (
        x if x.dtype == dtype else x.to(dtype) for x in (qkv, rate, state, *inner[:4])
    )
    inner = Inner(gain, bias, sharpness, threshold, inner.eps, inner.stabilize, inner.cut_gradient)
    keep = None if keep is None else keep.to(dtype)
    with without_autocast(qkv):
        form = _FORMS.pick(qkv, backend=backend or "auto")
        if qkv.shape[1] == 0:
            return qkv[..., : state.shape[-1]], state
        return form(qkv, rate, keep, state, resets.bool(), inner)


def _check_shapes(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, resets: Tensor, inner: Inner
) -> None:
    batch, length, d = qkv.shape[0], qkv.shape[1], inner.gain.shape[0]
    for name, tensor, shape in (
        ("qkv", qkv, (batch, length, 3 * d)),
        ("rate", rate, (batch, length)),
        ("keep", keep, (batch, length)),
        ("state", state, (batch, d, d)),
        ("resets", resets, (batch, length)),
        ("bias", inner.bias, (d,)),
        ("sharpness", inner.sharpness, ()),
        ("threshold", inner.threshold, ()),
    ):
        if tensor is not None and tensor.shape != shape:
            raise InputError(f"{name} has shape {tuple(tensor.shape)}, but must have {shape}.")
