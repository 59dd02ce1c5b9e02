"""The gated delta rule in plain PyTorch, for any device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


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
