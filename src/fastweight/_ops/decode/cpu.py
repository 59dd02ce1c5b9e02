"""The kernel of csrc/decode, as an operator and as a loop that checks its tensors only once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.delta_mixer.portable import HEAD_SIZE, TAPS
from fastweight._ops.operators import define


class LayerWeights(NamedTuple):
    """In the order of `Layer` in decode.cpp."""

    mixer_norm: Tensor
    project: Tensor
    taps: Tensor
    gate_bias: Tensor
    out: Tensor
    mlp_norm: Tensor
    up: Tensor
    down: Tensor


class AddedInput(NamedTuple):
    """`values @ matrix.T` is added to the embeddings, for whatever `values` holds at each step."""

    values: Tensor
    matrix: Tensor


_WEIGHTS = len(LayerWeights._fields)


def _fake(
    tokens: Tensor, embedding: Tensor, norm: Tensor, weights: list[Tensor], state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The logits and the next state. The lists run layer by layer, with two states to each."""
    layers = len(weights) // _WEIGHTS
    if not layers or (len(weights), len(state)) != (_WEIGHTS * layers, 2 * layers):
        raise InputError(f"Each layer must have {_WEIGHTS} weights and 2 tensors of state.")
    (batch,), (vocab, d) = sizes("tokens", tokens, 1), sizes("embedding", embedding, 2)
    first = LayerWeights(*weights[:_WEIGHTS])
    heads, hidden = sizes("gate_bias", first.gate_bias, 1)[0] // 2, sizes("up", first.up, 2)[0]
    width = heads * HEAD_SIZE
    check("tokens", tokens, (batch,), torch.int64)
    check("embedding", embedding, (vocab, d))
    check("norm", norm, (d,))
    mixer = [(d,), (4 * width + 2 * heads, d), (TAPS, 3 * width), (2 * heads,), (d, width)]
    shapes = [*mixer, (d,), (hidden, d), (d, hidden)]
    for index, tensor in enumerate(weights):
        check(LayerWeights._fields[index % _WEIGHTS], tensor, shapes[index % _WEIGHTS])
    for history, fast_weights in zip(state[::2], state[1::2], strict=True):
        check("the history", history, (batch, TAPS - 1, 3 * width))
        check("the fast weights", fast_weights, (batch, heads, HEAD_SIZE, HEAD_SIZE))
    return embedding.new_empty(batch, vocab), [empty_like(x) for x in state]


class _BoundCall:
    """A call of the kernel on tensors that `_fake` has checked, which it keeps alive."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        weights: list[Tensor],
        state: list[Tensor],
        logits: Tensor,
        new_state: list[Tensor],
        added: AddedInput | None = None,
    ) -> None:
        tokens, embedding, norm = inputs
        rows = [
            [*weights[_WEIGHTS * i : _WEIGHTS * (i + 1)], *state[j : j + 2], *new_state[j : j + 2]]
            for i, j in enumerate(range(0, len(state), 2))
        ]
        table = torch.tensor([[kernels.address(x) for x in row] for row in rows], device="cpu")
        first, (vocab, d) = LayerWeights(*weights[:_WEIGHTS]), embedding.shape
        widths = (first.out.shape[1], len(first.project), len(first.up))
        settings = (len(tokens), len(rows), d, state[1].shape[1], *widths, vocab, d**0.5)
        product = (0, None, None) if added is None else (added.matrix.shape[1], *added)
        tensors = (table, embedding, norm, tokens, logits, *product)
        self.run: Callable[[], None] = kernels.bind("decode_token", *settings, *tensors, keep=rows)


def _check_vocabulary(tokens: Sequence[int], vocab_size: int) -> None:
    if len(tokens) and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise IndexError(f"The tokens {tokens} are not all in the vocabulary.")


def _run(
    tokens: Tensor, embedding: Tensor, norm: Tensor, weights: list[Tensor], state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    logits, new_state = _fake(tokens, embedding, norm, weights, state)
    inputs, weights, state = (
        [x.contiguous() for x in group] for group in ((tokens, embedding, norm), weights, state)
    )
    call = _BoundCall(inputs, weights, state, logits, new_state)
    _check_vocabulary(tokens.tolist(), len(embedding))
    call.run()
    return logits, new_state


decode_token = define(
    "decode_token(Tensor tokens, Tensor embedding, Tensor norm, Tensor[] weights, Tensor[] state) "
    "-> (Tensor, Tensor[])",
    _run,
    _fake,
)


class TokenStep:
    """Does what `decode_token` does, over and over, on its own copy of the state.

    For a small model, dispatching and checking take longer than a token's arithmetic.
    """

    def __init__(
        self,
        embedding: Tensor,
        norm: Tensor,
        layers: Sequence[LayerWeights],
        states: Sequence[Sequence[Tensor]],
        added: AddedInput | None = None,
    ) -> None:
        """`states` holds each layer's convolution history and fast weights."""
        tokens = torch.zeros(len(states[0][0]), dtype=torch.int64, device="cpu")
        inputs = (tokens, _as_float32(embedding), _as_float32(norm))
        weights = [_as_float32(x) for layer in layers for x in layer]
        first = [_as_float32(x).clone() for state in states for x in state]
        logits, second = _fake(*inputs, weights, first)
        if added is not None:
            added = AddedInput(added.values, _as_float32(added.matrix))
            check("the added values", added.values, (len(tokens), added.matrix.shape[-1]))
            check("the added matrix", added.matrix, (len(norm), added.matrix.shape[-1]))
        self.logits = logits
        # The two copies of the state take turns to be read and written.
        self._calls = [
            _BoundCall(inputs, weights, old, logits, new, added)
            for old, new in ((first, second), (second, first))
        ]
        self._tokens, self._logits = tokens.numpy(), logits.numpy()

    def __call__(self, tokens: Sequence[int]) -> npt.NDArray[np.float32]:
        """The logits [B, vocab] after one more token in each row, valid until the next call."""
        _check_vocabulary(tokens, self._logits.shape[1])
        self._tokens[:] = tokens
        self._calls[0].run()
        self._calls.reverse()
        return self._logits


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().float().resolve_neg().contiguous()
