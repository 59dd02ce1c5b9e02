"""TTT-Linear and TTT-MLP (Sun et al., 2024), with the parameter names of their authors' code.

B is the batch, T the tokens, H the heads and P the number of weights in a head's inner model.
"""

import math
import numbers
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweight._model.initialisation import random_matrix, start_as_lookup
from fastweight._ops.convolution import TAPS, convolve
from fastweight._ops.linear import linear, without_autocast
from fastweight._ops.ttt_rule import HIDDEN_RATIO, NORM_EPSILON, ttt_rule

_INITIAL_STD = 0.02
_BACKENDS = ("auto", "native", "portable", "reference")


class MiniBatchState(NamedTuple):
    """What `TTTLinear` and `TTTMLP` remember. Its floats have at least float32's precision."""

    fast_weights: Tensor
    """As at the start of this mini-batch, [B, H, P]: W1, b1 and any W2 and b2, end to end."""
    gradient_sum: Tensor
    """Of this mini-batch's tokens so far, each times its rate, [B, H, P]."""
    position: Tensor
    """How many tokens of this mini-batch have been read, [B], as int64."""
    history: Tensor
    """The convolutions' last inputs, [B, 3, d_model]. Without `share_qk` it is [B, 0, d_model]."""


class _Projection(nn.Linear):
    def __init__(self, d_model: int) -> None:
        super().__init__(d_model, d_model, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=_INITIAL_STD)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight)


def _random(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).normal_(std=_INITIAL_STD))


def _check_settings(d_model: int, heads: int, size: int, base_lr: float, backend: str) -> None:
    for name, count in (("d_model", d_model), ("heads", heads), ("mini_batch_size", size)):
        if not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}.")
    if d_model % (2 * heads):
        raise ValueError(
            f"d_model {d_model} cannot be divided into {heads} heads of an even size, which "
            f"rotary positions need. Make it a multiple of {2 * heads}."
        )
    if not (isinstance(base_lr, numbers.Real) and 0 <= base_lr < math.inf):
        raise ValueError(f"base_lr must be a finite number of at least 0, not {base_lr!r}.")
    if backend not in _BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Use one of: {', '.join(_BACKENDS)}.")


class MiniBatchTTT(nn.Module):
    """All of both layers but the shape of the inner model."""

    def __init__(
        self,
        d_model: int,
        heads: int,
        mini_batch_size: int,
        base_lr: float,
        use_gate: bool,
        share_qk: bool,
        backend: str,
    ) -> None:
        super().__init__()
        _check_settings(d_model, heads, mini_batch_size, base_lr, backend)
        self.d_model, self.heads, self.head_size = d_model, heads, d_model // heads
        self.mini_batch_size, self.base_lr, self.backend = mini_batch_size, base_lr, backend
        self.use_gate, self.share_qk = use_gate, share_qk

        self.q_proj = _Projection(d_model)
        if share_qk:
            self.conv_q = nn.Conv1d(d_model, d_model, TAPS, groups=d_model)
            self.conv_k = nn.Conv1d(d_model, d_model, TAPS, groups=d_model)
        else:
            self.k_proj = _Projection(d_model)
        self.v_proj = _Projection(d_model)
        if use_gate:
            self.g_proj = _Projection(d_model)
        self.o_proj = _Projection(d_model)
        self.post_norm = nn.LayerNorm(d_model, eps=NORM_EPSILON)
        self.learnable_ttt_lr_weight = _random(heads, 1, d_model)
        self.learnable_ttt_lr_bias = nn.Parameter(torch.zeros(heads, 1))
        self.learnable_token_idx = nn.Parameter(torch.zeros(mini_batch_size))
        self.ttt_norm_weight = nn.Parameter(torch.ones(heads, self.head_size))
        self.ttt_norm_bias = nn.Parameter(torch.zeros(heads, self.head_size))

    def _inner_parameters(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _rule_weights(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """τ, the inner norm's weight and bias, and the first fast weights [H, P]."""
        offsets = self.learnable_token_idx.to(dtype)
        counts = torch.arange(1, self.mini_batch_size + 1, dtype=dtype, device=offsets.device)
        initial = torch.cat([each.flatten(1) for each in self._inner_parameters()], dim=1)
        rest = (self.ttt_norm_weight, self.ttt_norm_bias, initial)
        return (counts.reciprocal() + offsets).clamp(min=0), *(each.to(dtype) for each in rest)

    def _filters(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """The taps [TAPS, d_model] and the bias, for the queries and for the keys."""
        return [
            (each.weight[:, 0].T.to(dtype), cast(Tensor, each.bias).to(dtype))
            for each in (self.conv_q, self.conv_k)
        ]

    def forward(
        self, x: Tensor, state: MiniBatchState | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, MiniBatchState]:
        """Mix `x` [B, T, d_model], forgetting everything before each token marked in `resets`."""
        self._check_call(x, state, resets)
        batch, length, _ = x.shape
        dtype = torch.promote_types(x.dtype, torch.float32)
        if resets is None:
            resets = torch.zeros(batch, length, dtype=torch.bool, device=x.device)
        if state is None:
            no_history = x.new_zeros(batch, self._history_length, self.d_model, dtype=dtype)
        *carried, history = (None, None, None, no_history) if state is None else state

        q, v = self.q_proj(x).to(dtype), self.v_proj(x).to(dtype)
        k = q if self.share_qk else self.k_proj(x).to(dtype)
        logits = F.linear(x, self.learnable_ttt_lr_weight[:, 0], self.learnable_ttt_lr_bias[:, 0])
        with without_autocast(x):
            if self.share_qk:
                (q, _), (k, history) = [
                    convolve(q, taps, bias, resets, history, backend=self.backend)
                    for taps, bias in self._filters(dtype)
                ]
            q, k, v = (each.unflatten(-1, (self.heads, -1)) for each in (q, k, v))
            rate = logits.to(dtype).sigmoid() * (self.base_lr / self.head_size)
            out, *carried = ttt_rule(
                q, k, v, rate, *self._rule_weights(dtype), resets, *carried, backend=self.backend
            )
            out = self.post_norm(out.flatten(2).to(self.post_norm.weight.dtype))
        if self.use_gate:
            out = out * F.gelu(self.g_proj(x), approximate="tanh")
        return self.o_proj(out), MiniBatchState._make([*carried, history])

    @property
    def _history_length(self) -> int:
        return TAPS - 1 if self.share_qk else 0

    def _check_call(self, x: Tensor, state: MiniBatchState | None, resets: Tensor | None) -> None:
        if x.ndim != 3 or x.shape[1] == 0 or x.shape[2] != self.d_model:
            raise ValueError(
                f"x must be [batch, tokens, {self.d_model}] with at least one token, not "
                f"{list(x.shape)}."
            )
        if resets is not None and (resets.shape != x.shape[:2] or resets.dtype != torch.bool):
            raise ValueError(
                f"resets must be torch.bool {list(x.shape[:2])}, not {resets.dtype} "
                f"{list(resets.shape)}."
            )
        if state is None:
            return
        batch, inner_weights = x.shape[0], sum(w.numel() for w in self._inner_parameters())
        weights = (batch, self.heads, inner_weights // self.heads)
        expected = [weights, weights, (batch,), (batch, self._history_length, self.d_model)]
        if (found := [tuple(each.shape) for each in state]) != expected:
            raise ValueError(
                f"The state is of another layer or batch. Its parts must have the shapes "
                f"{expected}, not {found}."
            )
        wide = torch.promote_types(x.dtype, torch.float32)
        if (types := [each.dtype for each in state]) != [wide, wide, torch.int64, wide]:
            raise ValueError(f"The state must have {wide} and an int64 position, not {types}.")

    def extra_repr(self) -> str:
        return f"heads={self.heads}, mini_batch_size={self.mini_batch_size}, base_lr={self.base_lr}"


class TTTLinear(MiniBatchTTT):
    """A drop-in for causal self-attention whose state is a linear model in each head.

    That model takes a gradient step on each mini-batch of tokens, to tell a token's value from its
    key, and then answers its query. `use_gate` gates the output, and `share_qk` makes queries and
    keys by two short convolutions of one projection. The paper trains with both.
    """

    def __init__(
        self,
        d_model: int,
        heads: int,
        mini_batch_size: int = 16,
        base_lr: float = 1.0,
        use_gate: bool = False,
        share_qk: bool = False,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(d_model, heads, mini_batch_size, base_lr, use_gate, share_qk, backend)
        self.W1 = _random(heads, self.head_size, self.head_size)
        self.b1 = nn.Parameter(torch.zeros(heads, 1, self.head_size))

    def _inner_parameters(self) -> tuple[Tensor, ...]:
        return self.W1, self.b1


class TTTMLP(MiniBatchTTT):
    """As `TTTLinear`, with a two-layer MLP in each head that is four times as wide as the head."""

    def __init__(
        self,
        d_model: int,
        heads: int,
        mini_batch_size: int = 16,
        base_lr: float = 0.1,
        use_gate: bool = False,
        share_qk: bool = False,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(d_model, heads, mini_batch_size, base_lr, use_gate, share_qk, backend)
        hidden = HIDDEN_RATIO * self.head_size
        self.W1 = _random(heads, self.head_size, hidden)
        self.b1 = nn.Parameter(torch.zeros(heads, 1, hidden))
        self.W2 = _random(heads, hidden, self.head_size)
        self.b2 = nn.Parameter(torch.zeros(heads, 1, self.head_size))

    def _inner_parameters(self) -> tuple[Tensor, ...]:
        return self.W1, self.b1, self.W2, self.b2


@torch.no_grad()
def as_mixer(kind: type[TTTLinear | TTTMLP], d_model: int, heads: int) -> nn.Module:
    """As the paper trains them. Stored models rely on these settings, defaults included."""
    mixer = kind(d_model, heads, use_gate=True, share_qk=True)
    # The paper's first weights suit far wider models. These start as those of `delta` do.
    for projection in (mixer.q_proj, mixer.v_proj, mixer.g_proj):
        projection.weight = random_matrix(d_model, d_model)
    mixer.o_proj.weight.zero_()
    (query_taps, query_bias), (key_taps, key_bias) = mixer._filters(mixer.W1.dtype)
    start_as_lookup(query_taps, key_taps)
    query_bias.zero_()
    key_bias.zero_()
    # Under the inner norm, small weights take large steps, which would drown them at once.
    for matrix in mixer._inner_parameters()[::2]:
        matrix.normal_(std=mixer.head_size**-0.5)
    return mixer
