"""Axiom's update rule: what every form is given, and the definition that they are tested on."""

from typing import NamedTuple

import torch
from torch import Tensor

# The engine fixes these, whatever a model's `norm_eps`. csrc/axiom repeats them.
KEY_EPS = 1e-6
ERROR_EPS = 1e-5
STATE_LIMIT = 10.0


class Inner(NamedTuple):
    """One layer's inner learner."""

    gain: Tensor
    """γ [d], shared by both layer norms."""
    bias: Tensor
    """b [d], added to the prediction."""
    sharpness: Tensor
    """α [], how steeply the rate rises with the size of the error."""
    threshold: Tensor
    """β [], the size of error that halves the rate."""
    eps: float
    stabilize: bool
    cut_gradient: bool
    """Treat the state that each token inherits as a constant, as Axiom's own trainer does."""


def axiom_rule(
    qkv: Tensor, rate: Tensor, keep: Tensor | None, state: Tensor, resets: Tensor, inner: Inner
) -> tuple[Tensor, Tensor]:
    """See `axiom_rule` in this package. Autograd holds several d×d matrices for every token."""

    def norm(z: Tensor) -> Tensor:
        variance = z.var(1, correction=0, keepdim=True)
        return inner.gain[:, None] * (z - z.mean(1, keepdim=True)) / (variance + inner.eps).sqrt()

    identity = torch.eye(state.shape[-1], dtype=state.dtype, device=state.device)
    w = state.detach() if inner.cut_gradient else state
    outputs = []
    for t in range(qkv.shape[1]):
        q, k, v = qkv[:, t, :, None].chunk(3, dim=1)  # columns, [B, d, 1]
        w = torch.where(resets[:, t, None, None], identity, w)
        key = k / (k.norm(dim=1, keepdim=True) + KEY_EPS) if inner.stabilize else k
        prediction = w @ key + inner.bias[:, None]
        target = v - k
        error = norm(prediction) - target
        surprise = inner.sharpness * (error.norm(dim=1, keepdim=True) - inner.threshold)
        eta = rate[:, t, None, None] * surprise.sigmoid()
        error = error / (prediction.var(1, correction=0, keepdim=True) + ERROR_EPS).sqrt()
        w = w - eta * error @ key.mT
        if keep is not None:
            w = keep[:, t, None, None] * w + eta * target @ key.mT
        if inner.stabilize:
            w = w.clamp(-STATE_LIMIT, STATE_LIMIT)
        outputs.append(norm(q + w.mT @ q)[..., 0])
        if inner.cut_gradient:
            w = w.detach()
    return torch.stack(outputs, dim=1), w
