"""Runs Axiom's update rule in the fastest form that the device has."""

from typing import Literal

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops.axiom import cpu, portable, reference
from fastweight._ops.axiom.inner import Inner
from fastweight._ops.forms import Forms
from fastweight._ops.linear import without_autocast

__all__ = ["Backend", "Inner", "axiom_rule"]

Backend = Literal["native", "portable", "reference"]

_FORMS = Forms(portable.axiom_rule, cpu.axiom_rule, reference=reference.axiom_rule)


def axiom_rule(
    qkv: Tensor,
    rate: Tensor,
    keep: Tensor | None,
    state: Tensor,
    resets: Tensor,
    inner: Inner,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Update the fast weights on each token, then read them. docs/axiom.md has the equations.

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
