"""The operations of the TTT model in plain PyTorch, for any device.

These define what the native kernels compute. The file imports only torch, because exported models
carry a copy of it. B is the batch, T the tokens, H the heads, D the head size and W = H * D.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_SIZE = 32
TAPS = 4
NORM_EPSILON = 1e-5
UNIT_EPSILON = 1e-6

Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

linear = F.linear


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_forget: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule a chunk at a time, so that nearly all the work is matrix products."""
    length = q.shape[1]
    size = min(length, 32 if q.device.type == "cpu" else 64)

    def chunked(x: Tensor) -> Tensor:
        # Padding neither writes nor forgets. The result is [chunks, B, H, size, width].
        padded = F.pad(x, (0, 0, 0, 0, 0, -length % size))
        return padded.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)

    q, k, v, rate, log_forget = map(chunked, (q, k, v, rate[..., None], log_forget[..., None]))
    earlier = torch.ones(size, size, dtype=torch.bool, device=q.device).tril(-1)
    # decay[i, j] is what is left at token i of a write at token j. Subtracting two running sums
    # would be cheaper, but loses all precision after one gate that is nearly shut.
    decay = torch.where(earlier, log_forget, 0.0).cumsum(-2).exp().tril()
    from_start = log_forget.cumsum(-2).exp()

    # Each write depends on the earlier ones in its chunk, through a unit triangular system.
    overlap = (rate * (k @ k.mT) * decay).tril(-1)
    wanted = rate * torch.cat([v, from_start * k], dim=-1)
    solved = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
    values, keys = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    keys_at_end = (decay[..., -1, :, None] * k).mT

    starts, writes = [], []
    for value, key, key_at_end, kept in zip(
        values, keys, keys_at_end, from_start[..., -1:, :], strict=True
    ):
        starts.append(state)
        writes.append(value - key @ state)
        state = kept * state + key_at_end @ writes[-1]
    out = (from_start * q) @ torch.stack(starts) + (q @ k.mT * decay) @ torch.stack(writes)
    return out.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length], state


def _convolve(x: Tensor, taps: Tensor, resets: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """A causal convolution of each channel that never reaches back past a reset."""
    length = x.shape[1]
    joined = torch.cat([history, x], dim=1)
    document = F.pad(resets.cumsum(1), (TAPS - 1, 0))[..., None]
    out = taps[-1] * x
    for tap in range(TAPS - 1):
        same = document[:, tap : tap + length] == document[:, TAPS - 1 :]
        out = out + taps[tap] * torch.where(same, joined[:, tap : tap + length], 0.0)
    return out, torch.where(document[:, length:] == document[:, -1:], joined[:, length:], 0.0)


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
) -> tuple[Tensor, Tensor, Tensor]:
    """All of the mixer between its two projections. Returns output [B, T, W], history and state.

    `projected` [B, T, 4W + 2H] holds q, k, v, the output gate, and each head's rate and forget
    logits. `taps` is [TAPS, 3W], `gate_bias` [2H], `resets` [B, T], `history` [B, TAPS - 1, 3W]
    and `state` [B, H, D, D]. The arithmetic has the state's precision, also under autocast.
    """
    heads = state.shape[1]
    width = heads * HEAD_SIZE
    with torch.autocast(projected.device.type, enabled=False):
        qkv, gate, logits = projected.to(state.dtype).split([3 * width, width, 2 * heads], dim=-1)
        qkv, history = _convolve(qkv, taps, resets, history)
        q, k, v = F.silu(qkv).unflatten(-1, (3, heads, HEAD_SIZE)).unbind(2)
        rate, forget = (logits + gate_bias).chunk(2, dim=-1)
        log_forget = F.logsigmoid(forget).masked_fill(resets[..., None], -torch.inf)
        out, state = rule(_unit(q), _unit(k), v, rate.sigmoid(), log_forget, state)
        out = F.rms_norm(out, (HEAD_SIZE,), eps=NORM_EPSILON).flatten(2) * F.silu(gate)
    return out.to(projected.dtype), history, state


def add_norm(
    stream: Tensor | None, branch: Tensor, weight: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    """Add a branch to the residual stream. Returns the stream and its RMS norm."""
    total = F.dropout(branch.to(weight.dtype), dropout)
    if stream is not None:
        total = stream + total
    return total, F.rms_norm(total, weight.shape, weight, NORM_EPSILON).to(branch.dtype)


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    hidden = F.relu(F.linear(x, up))
    return F.linear(hidden * hidden, down)
