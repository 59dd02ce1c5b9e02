"""The whole TTT network for one token, in a single call of the kernel of csrc/decode.

Each tuple of weights has its fields in the order of its struct there.
"""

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
from fastweight._ops.ttt_rule.cpu import check_learned, check_state


class DeltaWeights(NamedTuple):
    project: Tensor
    taps: Tensor
    gate_bias: Tensor
    out: Tensor

    def checked_sizes(self, batch: int, d: int, state: Sequence[Tensor]) -> list[int]:
        heads = sizes("gate_bias", self.gate_bias, 1)[0] // 2
        width = heads * HEAD_SIZE
        check("project", self.project, (4 * width + 2 * heads, d))
        check("taps", self.taps, (TAPS, 3 * width))
        check("gate_bias", self.gate_bias, (2 * heads,))
        check("out", self.out, (d, width))
        check("the history", state[0], (batch, TAPS - 1, 3 * width))
        check("the fast weights", state[1], (batch, heads, HEAD_SIZE, HEAD_SIZE))
        return [heads, width]


class MiniBatchWeights(NamedTuple):
    """Of TTT-Linear or TTT-MLP, with a gate and a shared projection for queries and keys."""

    query: Tensor
    value: Tensor
    gate: Tensor
    out: Tensor
    query_taps: Tensor
    query_bias: Tensor
    key_taps: Tensor
    key_bias: Tensor
    post_norm_weight: Tensor
    post_norm_bias: Tensor
    rate_weight: Tensor
    rate_bias: Tensor
    largest_rate: Tensor
    scales: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    initial: Tensor

    def checked_sizes(self, batch: int, d: int, state: Sequence[Tensor]) -> list[int]:
        heads, size, hidden, span = check_learned(*self[-4:])
        check("norm_weight", self.norm_weight.flatten(), (d,))
        filters = 2 * [(TAPS, d), (d,)]
        shapes = [*4 * [(d, d)], *filters, (d,), (d,), (heads, d), (heads,), ()]
        for name, tensor, shape in zip(self._fields, self, shapes, strict=False):
            check(name, tensor, shape)
        check_state(batch, self.initial, *state[:3])
        check("the history", state[3], (batch, TAPS - 1, d))
        return [heads, size, hidden, span]


_STATE_SIZES = {DeltaWeights: 2, MiniBatchWeights: 4}
"""The number of tensors in each mixer's state. The order is that of `Mixer` in the kernel."""


class LayerWeights(NamedTuple):
    mixer_norm: Tensor
    mlp_norm: Tensor
    up: Tensor
    down: Tensor
    mixer: DeltaWeights | MiniBatchWeights


class AddedInput(NamedTuple):
    """`values @ matrix.T` is added to the embeddings, for whatever `values` holds at each step."""

    values: Tensor
    matrix: Tensor


class TokenStep:
    """Decodes token after token, on its own copy of the state.

    It checks its tensors only once: for a small model, that takes longer than a token's arithmetic.
    """

    def __init__(
        self,
        embedding: Tensor,
        norm: Tensor,
        layers: Sequence[LayerWeights],
        states: Sequence[Sequence[Tensor]],
        added: AddedInput | None = None,
    ) -> None:
        embedding, norm, batch = _as_float32(embedding), _as_float32(norm), len(states[0][0])
        vocab, d = sizes("embedding", embedding, 2)
        check("embedding", embedding, (vocab, d))
        check("norm", norm, (d,))
        product: tuple[kernels.Argument, ...] = (0, None, None)
        if added is not None:
            matrix, width = _as_float32(added.matrix), added.matrix.shape[-1]
            check("the added values", added.values, (batch, width))
            check("the added matrix", matrix, (d, width))
            product = (width, added.values, matrix)
        layers = [_layer_as_float32(each) for each in layers]
        # The two copies of the state take turns to be read and written.
        first = [[_as_float32(x).clone() for x in state] for state in states]
        second = [[empty_like(x) for x in state] for state in first]
        tokens = torch.zeros(batch, dtype=torch.int64, device="cpu")
        self.logits = embedding.new_empty(batch, vocab)

        def bind(old: list[list[Tensor]], new: list[list[Tensor]]) -> Callable[[], None]:
            rows = zip(layers, old, new, strict=True)
            table = torch.tensor([x for row in rows for x in _entry(*row, batch, d)], device="cpu")
            settings = (batch, len(layers), d, vocab, d**0.5)
            tensors = (table, embedding, norm, tokens, self.logits, *product)
            return kernels.bind("decode_token", *settings, *tensors, keep=(layers, old, new))

        self._calls = [bind(first, second), bind(second, first)]
        self._states = [[x.numpy() for state in copy for x in state] for copy in (first, second)]
        self._tokens, self._logits = tokens.numpy(), self.logits.numpy()

    def __call__(
        self, tokens: Sequence[int], parents: Sequence[int] | None = None
    ) -> npt.NDArray[np.float32]:
        """The logits [B, vocab] after one more token in each row, valid until the next call.

        With `parents`, the first rows go on from those rows, and any others are left idle.
        """
        if len(tokens) and not 0 <= min(tokens) <= max(tokens) < self._logits.shape[1]:
            raise IndexError(f"The tokens {tokens} are not all in the vocabulary.")
        self._tokens[: len(tokens)] = tokens
        if parents is not None:
            for part in self._states[0]:
                part[: len(parents)] = part[list(parents)]
        self._calls[0]()
        self._calls.reverse()
        self._states.reverse()
        return self._logits[: len(tokens)]


def _entry(
    layer: LayerWeights, old: list[Tensor], new: list[Tensor], batch: int, d: int
) -> list[int]:
    """A layer's part of the kernel's table, once its tensors have been checked."""
    kind, (hidden, _) = type(layer.mixer), sizes("up", layer.up, 2)
    if len(old) != _STATE_SIZES[kind]:
        raise InputError("Each layer must have as many tensors in its state as its mixer takes.")
    shapes = [(d,), (d,), (hidden, d), (d, hidden)]
    for name, tensor, shape in zip(layer._fields, layer[:-1], shapes, strict=False):
        check(name, tensor, shape)
    mixer_sizes = layer.mixer.checked_sizes(batch, d, old)
    addresses = map(kernels.address, [*layer[:-1], *layer.mixer, *old, *new])
    return [list(_STATE_SIZES).index(kind), hidden, *addresses, *mixer_sizes]


def _layer_as_float32(layer: LayerWeights) -> LayerWeights:
    mixer = type(layer.mixer)(*map(_as_float32, layer.mixer))
    return LayerWeights._make([*map(_as_float32, layer[:-1]), mixer])


def _as_float32(tensor: Tensor) -> Tensor:
    """A count stays as it is."""
    wide = tensor.detach().float() if tensor.is_floating_point() else tensor
    return wide.resolve_neg().contiguous()
