"""Runs Axiom's update rule in the fastest form that the device has."""

from typing import Literal

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.axiom import native, portable, reference
from fastweight._ops.axiom.inner import Inner

__all__ = ["Backend", "Inner", "axiom_rule"]

Backend = Literal["native", "portable", "reference"]
FORMS = {
    "native": native.axiom_rule,
    "portable": portable.axiom_rule,
    "reference": reference.axiom_rule,
}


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
    has_kernel = qkv.is_cpu and dtype == torch.float32 and kernels.library() is not None
    backend = backend or ("native" if has_kernel else "portable")
    if backend not in FORMS:
        raise InputError(f"There is no {backend!r} backend. Use one of: {', '.join(FORMS)}.")
    if backend == "native" and not has_kernel:
        raise InputError(
            "The native backend needs the compiled kernels, and CPU tensors of at most 32 bits. "
            "Use the portable backend."
        )
    if qkv.shape[1] == 0:
        return qkv[..., : state.shape[-1]].to(dtype), state.to(dtype)
    gain, bias, sharpness, threshold = (parameter.to(dtype) for parameter in inner[:4])
    inner = inner._replace(gain=gain, bias=bias, sharpness=sharpness, threshold=threshold)
    keep = None if keep is None else keep.to(dtype)
    with torch.autocast(qkv.device.type, enabled=False):
        return FORMS[backend](
            qkv.to(dtype), rate.to(dtype), keep, state.to(dtype), resets.bool(), inner
        )


def _check_shapes(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, resets: Tensor, inner: Inner
) -> None:
    batch, length, d = len(qkv), qkv.shape[1], len(inner.gain)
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
