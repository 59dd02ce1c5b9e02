"""Axiom's update rule in chunks, in PyTorch for any device.

Every update has the form W ← aW + uκᵀ. The write u depends on W through a layer norm, so tokens
still go one by one. But within a chunk they need only each other's writes and keys, and the d×d
state is touched once per chunk, by matrix products.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._axiom.rule import reference
from fastweight._axiom.rule.reference import ERROR_EPS, KEY_EPS, STATE_LIMIT, Inner

CHUNK = 32


def axiom_rule(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, resets: Tensor, inner: Inner
) -> tuple[Tensor, Tensor]:
    """See `axiom_rule` in this package."""
    if qkv.is_meta:  # The chunks depend on values, and there are none.
        return reference.axiom_rule(qkv, rate, keep, state, resets, inner)
    identity = torch.eye(state.shape[-1], dtype=state.dtype, device=state.device)
    outputs = []
    for span in _spans(resets):
        tokens = qkv[:, span], rate[:, span], None if keep is None else keep[:, span]
        state = torch.where(resets[:, span.start, None, None], identity, state)
        output, state = _chunk(*tokens, state, inner) or reference.axiom_rule(
            *tokens, state, resets[:, span], inner
        )
        outputs.append(output)
    return torch.cat(outputs, dim=1), state


def _spans(resets: Tensor) -> Iterator[slice]:
    """Chunks in which only the first token can have a reset."""
    edges = sorted({0, *resets.any(0).nonzero().flatten().tolist(), resets.shape[1]})
    for first, end in itertools.pairwise(edges):
        for start in range(first, end, CHUNK):
            yield slice(start, min(start + CHUNK, end))


def _chunk(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, inner: Inner
) -> tuple[Tensor, Tensor] | None:
    """None if the state might reach its limit, since clamping is not an update of that form."""

    def past(x: Tensor) -> Tensor:
        return x.detach() if inner.cut_gradient else x

    q, k, v = qkv.chunk(3, dim=-1)
    keys = k / (k.norm(dim=-1, keepdim=True) + KEY_EPS) if inner.stabilize else k
    decay = torch.ones_like(rate) if keep is None else keep
    left = past(decay_products(decay))
    of_state, of_writes = left[:, :-1, :1], left[:, :-1, 1:]
    state = past(state)

    pending = of_state * (keys @ state.mT) + inner.bias
    overlaps = (of_writes * (keys @ past(keys).mT)).unbind(2)
    steps = zip((v - k).unbind(1), rate[..., None].unbind(1), overlaps, strict=True)
    rows = []
    for t, (target, token_rate, overlap) in enumerate(steps):
        gate = None if keep is None else keep[:, t, None]
        rows.append(_write(pending[:, 0], target, token_rate, gate, inner))
        pending = torch.addcmul(pending[:, 1:], overlap[:, t + 1 :, None], past(rows[-1])[:, None])
    writes = torch.stack(rows, dim=1)
    if inner.stabilize and (state.abs() + writes.abs().mT @ keys.abs()).max() > STATE_LIMIT:
        return None

    recalled = of_state * (q @ state) + (of_writes * (q @ past(writes).mT)) @ past(keys)
    read = decay[..., None] * recalled + (q * writes).sum(-1, keepdim=True) * keys
    state = left[:, -1:, :1] * state + (left[:, -1:, 1:] * writes.mT) @ keys
    return F.layer_norm(q + read, q.shape[-1:], inner.gain, eps=inner.eps), past(state)


def decay_products(decay: Tensor) -> Tensor:
    """[B, C+1, C+1]: after t updates, how much is left of the state (column 0) and of write s-1."""
    factors = F.pad(decay.log(), (1, 0))[..., None].expand(-1, -1, decay.shape[1] + 1)
    return factors.tril(-1).cumsum(1).exp().tril()


def _write(
    prediction: Tensor, target: Tensor, rate: Tensor, keep: Tensor | None, inner: Inner
) -> Tensor:
    error = F.layer_norm(prediction, target.shape[-1:], inner.gain, eps=inner.eps) - target
    size = error.norm(dim=-1, keepdim=True)
    step = error * (prediction.var(-1, correction=0, keepdim=True) + ERROR_EPS).rsqrt()
    direction = -step if keep is None else target - keep * step
    return rate * torch.sigmoid(inner.sharpness * (size - inner.threshold)) * direction
