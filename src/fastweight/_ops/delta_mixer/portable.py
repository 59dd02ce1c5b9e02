"""The delta mixer in plain PyTorch.

B is the batch, T the tokens, H the heads, D the head size and W = H * D.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._ops.convolution.portable import TAPS as TAPS
from fastweight._ops.convolution.portable import convolve
from fastweight._ops.delta_rule.portable import Rule, delta_rule
from fastweight._ops.linear.portable import without_autocast

HEAD_SIZE = 32
NORM_EPSILON = 1e-5
UNIT_EPSILON = 1e-6

Results = tuple[Tensor, Tensor, Tensor]


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPSILON)


def mix(
    projected: Tensor,
    taps: Tensor,
    gate_bias: Tensor,
    resets: Tensor,
    history: Tensor,
    state: Tensor,
    rule: Rule = delta_rule,
) -> Results:
    """All of the mixer between its two projections. Returns output [B, T, W], history and state.

    `projected` [B, T, 4W + 2H] holds q, k, v, the output gate, and each head's rate and forget
    logits. `taps` is [TAPS, 3W], `gate_bias` [2H], `resets` [B, T], `history` [B, TAPS - 1, 3W]
    and `state` [B, H, D, D]. The arithmetic has the state's precision, also under autocast.
    """
    heads = state.shape[1]
    width = heads * HEAD_SIZE
    with without_autocast(projected):
        qkv, gate, logits = projected.to(state.dtype).split([3 * width, width, 2 * heads], dim=-1)
        qkv, history = convolve(qkv, taps, None, resets, history)
        q, k, v = F.silu(qkv).unflatten(-1, (3, heads, HEAD_SIZE)).unbind(2)
        rate, forget = (logits + gate_bias.to(state.dtype)).chunk(2, dim=-1)
        log_forget = F.logsigmoid(forget).masked_fill(resets[..., None], -torch.inf)
        out, state = rule(_unit(q), _unit(k), v, rate.sigmoid(), log_forget, state)
        out = F.rms_norm(out, (HEAD_SIZE,), eps=NORM_EPSILON).flatten(2) * F.silu(gate)
    return out.to(projected.dtype), history, state
