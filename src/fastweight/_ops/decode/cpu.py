"""The kernel of csrc/decode, as an operator and as a loop that checks its tensors only once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.decode.mixer_weights import MIXERS, MixerWeights
from fastweight._ops.operators import define


class LayerWeights(NamedTuple):
    """The first four are in the order of `Block` in decode.cpp."""

    mixer_norm: Tensor
    mlp_norm: Tensor
    up: Tensor
    down: Tensor
    mixer: MixerWeights


class AddedInput(NamedTuple):
    """`values @ matrix.T` is added to the embeddings, for whatever `values` holds at each step."""

    values: Tensor
    matrix: Tensor


_BLOCK_WEIGHTS = len(LayerWeights._fields) - 1


def _by_layer(
    mixers: list[int], weights: list[Tensor], state: list[Tensor]
) -> Iterator[tuple[int, list[Tensor], list[Tensor]]]:
    """Each layer's mixer, weights and state, from lists that run layer by layer."""
    if not mixers or not set(mixers) <= set(range(len(MIXERS))):
        raise InputError(f"The kernel needs at least one layer, of mixers that it knows: {mixers}.")
    weight_counts = [_BLOCK_WEIGHTS + len(MIXERS[mixer][0]._fields) for mixer in mixers]
    state_counts = [MIXERS[mixer][1] for mixer in mixers]
    if (len(weights), len(state)) != (sum(weight_counts), sum(state_counts)):
        raise InputError("Each layer must have as many weights and states as its mixer takes.")
    return zip(mixers, _cut(weights, weight_counts), _cut(state, state_counts), strict=True)


def _cut(tensors: list[Tensor], counts: list[int]) -> list[list[Tensor]]:
    ends = itertools.accumulate(counts)
    return [tensors[end - count : end] for end, count in zip(ends, counts, strict=True)]


def _mixer_sizes(
    mixer: int, own: list[Tensor], state: list[Tensor], batch: int, d: int
) -> list[int]:
    return MIXERS[mixer][0]._make(own[_BLOCK_WEIGHTS:]).checked_sizes(batch, d, state)


def _fake(
    tokens: Tensor,
    embedding: Tensor,
    norm: Tensor,
    mixers: list[int],
    weights: list[Tensor],
    state: list[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """The logits and the next state."""
    (batch,), (vocab, d) = sizes("tokens", tokens, 1), sizes("embedding", embedding, 2)
    check("tokens", tokens, (batch,), torch.int64)
    check("embedding", embedding, (vocab, d))
    check("norm", norm, (d,))
    for mixer, own, own_state in _by_layer(mixers, weights, state):
        hidden = sizes("up", own[2], 2)[0]
        shapes = [(d,), (d,), (hidden, d), (d, hidden)]
        for name, tensor, shape in zip(LayerWeights._fields, own, shapes, strict=False):
            check(name, tensor, shape)
        _mixer_sizes(mixer, own, own_state, batch, d)
    return embedding.new_empty(batch, vocab), [empty_like(x) for x in state]


class _BoundCall:
    """A call of the kernel on tensors that `_fake` has checked, which it keeps alive."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        mixers: list[int],
        weights: list[Tensor],
        state: list[Tensor],
        logits: Tensor,
        new_state: list[Tensor],
        added: AddedInput | None = None,
    ) -> None:
        tokens, embedding, norm = inputs
        (vocab, d), batch, results = embedding.shape, len(tokens), iter(new_state)
        words: list[int] = []
        for mixer, own, before in _by_layer(mixers, weights, state):
            addresses = map(
                kernels.address, [*own, *before, *itertools.islice(results, len(before))]
            )
            words += [mixer, len(own[2]), *addresses, *_mixer_sizes(mixer, own, before, batch, d)]
        product = (0, None, None) if added is None else (added.matrix.shape[1], *added)
        tensors = (torch.tensor(words, device="cpu"), embedding, norm, tokens, logits, *product)
        settings, keep = (batch, len(mixers), d, vocab, d**0.5), (weights, state, new_state)
        self.run: Callable[[], None] = kernels.bind("decode_token", *settings, *tensors, keep=keep)


def _check_vocabulary(tokens: Sequence[int], vocab_size: int) -> None:
    if len(tokens) and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise IndexError(f"The tokens {tokens} are not all in the vocabulary.")


def _run(
    tokens: Tensor,
    embedding: Tensor,
    norm: Tensor,
    mixers: list[int],
    weights: list[Tensor],
    state: list[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    logits, new_state = _fake(tokens, embedding, norm, mixers, weights, state)
    inputs, weights, state = (
        [x.contiguous() for x in group] for group in ((tokens, embedding, norm), weights, state)
    )
    call = _BoundCall(inputs, mixers, weights, state, logits, new_state)
    _check_vocabulary(tokens.tolist(), len(embedding))
    call.run()
    return logits, new_state


decode_token = define(
    "decode_token(Tensor tokens, Tensor embedding, Tensor norm, int[] mixers, Tensor[] weights, "
    "Tensor[] state) -> (Tensor, Tensor[])",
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
        tokens = torch.zeros(len(states[0][0]), dtype=torch.int64, device="cpu")
        inputs = (tokens, _as_float32(embedding), _as_float32(norm))
        kinds = [kind for kind, _ in MIXERS]
        mixers = [kinds.index(type(layer.mixer)) for layer in layers]
        weights = [_as_float32(x) for layer in layers for x in (*layer[:-1], *layer.mixer)]
        first = [_as_float32(x).clone() for state in states for x in state]
        logits, second = _fake(*inputs, mixers, weights, first)
        if added is not None:
            added = AddedInput(added.values, _as_float32(added.matrix))
            check("the added values", added.values, (len(tokens), added.matrix.shape[-1]))
            check("the added matrix", added.matrix, (len(norm), added.matrix.shape[-1]))
        self.logits = logits
        # The two copies of the state take turns to be read and written.
        self._calls = [
            _BoundCall(inputs, mixers, weights, old, logits, new, added)
            for old, new in ((first, second), (second, first))
        ]
        self._states = [[x.numpy() for x in copy] for copy in (first, second)]
        self._tokens, self._logits = tokens.numpy(), logits.numpy()

    def __call__(
        self, tokens: Sequence[int], parents: Sequence[int] | None = None
    ) -> npt.NDArray[np.float32]:
        """The logits [B, vocab] after one more token in each row, valid until the next call.

        With `parents`, the first rows go on from those rows, and any others are left idle.
        """
        _check_vocabulary(tokens, self._logits.shape[1])
        self._tokens[: len(tokens)] = tokens
        if parents is not None:
            for part in self._states[0]:
                part[: len(parents)] = part[list(parents)]
        self._calls[0].run()
        self._calls.reverse()
        self._states.reverse()
        return self._logits[: len(tokens)]


def _as_float32(tensor: Tensor) -> Tensor:
    """A count stays as it is."""
    wide = tensor.detach().float() if tensor.is_floating_point() else tensor
    return wide.resolve_neg().contiguous()
