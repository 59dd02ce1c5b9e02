"""Axiom's update rule, token by token: the definition that the other forms are tested against."""

import torch
from torch import Tensor

from fastweight._axiom.rule.inner import ERROR_EPS, KEY_EPS, STATE_LIMIT, Inner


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
