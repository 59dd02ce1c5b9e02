"""The gated delta rule."""

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops.delta_rule import cpu, portable, reference
from fastweight._ops.forms import Forms
from fastweight._ops.linear import without_autocast

_LARGEST_NATIVE_HEAD = max(cpu.HEAD_SIZES)
_FORMS = Forms(
    portable.delta_rule,
    cpu.delta_rule,
    reference=reference.delta_rule,
    cpu_limits=f", with heads of at most {_LARGEST_NATIVE_HEAD}",
)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: Tensor,
    log_forget: Tensor,
    state: Tensor | None = None,
    *,
    resets: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """For each token and head, `S ← αS + β k (v − αSᵀk)ᵀ` and then `o = Sᵀq`.

    Args:
        q: Queries [B, T, H, K]. They are not scaled or normalised here.
        k: Keys [B, T, H, K]. The rule is stable when they have unit length.
        v: Values [B, T, H, V].
        rate: β, [B, T, H].
        log_forget: The logarithm of α, [B, T, H].
        state: S before the first token, [B, H, K, V]. Zero by default.
        resets: Booleans [B, T]. S is cleared before each token that is marked.
        backend: "reference", "portable", "native" or "auto".

    Returns:
        The outputs [B, T, H, V] in the type of `v`, and the last S in at least float32.
    """
    dtype = torch.promote_types(v.dtype, torch.float32)
    if q.ndim != 4 or v.ndim != 4 or not q.shape[1]:
        raise InputError("q and v must be [batch, tokens, heads, size], with at least one token.")
    batch, length, heads, keys = q.shape
    state_shape = (batch, heads, keys, v.shape[-1])
    state = v.new_zeros(state_shape, dtype=dtype) if state is None else state
    for name, tensor, shape in (
        ("k", k, q.shape),
        ("v", v, (batch, length, heads, v.shape[-1])),
        ("rate", rate, q.shape[:3]),
        ("log_forget", log_forget, q.shape[:3]),
        ("state", state, state_shape),
        ("resets", resets, q.shape[:2]),
    ):
        if tensor is not None and tensor.shape != shape:
            raise InputError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}.")
    if resets is not None:
        log_forget = log_forget.masked_fill(resets[..., None], -torch.inf)
    inputs = [x.to(dtype) for x in (q, k, v, rate, log_forget, state)]
    fits = max(state_shape[2:]) <= _LARGEST_NATIVE_HEAD
    with without_autocast(q):
        out, state = _FORMS.pick(inputs[0], fits=fits, backend=backend)(*inputs)
    return out.to(v.dtype), state
