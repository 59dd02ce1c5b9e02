"""The whole TTT network for one token, in a single call of the CPU kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._ops import kernels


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


class TokenStep:
    """Advances its own copy of the state. All tensors must be float32 and on the CPU."""

    def __init__(
        self,
        embedding: Tensor,
        norm: Tensor,
        layers: Sequence[LayerWeights],
        states: Sequence[Sequence[Tensor]],
    ) -> None:
        """`states` holds each layer's convolution history and fast weights."""
        weights = [[tensor.detach().contiguous() for tensor in layer] for layer in layers]
        first, second = (
            [[x.clone(memory_format=torch.contiguous_format) for x in state] for state in states]
            for _ in range(2)
        )
        self._pointed_at = (weights, first, second)
        (batch, heads), (vocab, d_model) = states[0][1].shape[:2], embedding.shape
        widths = (layers[0].out.shape[1], len(layers[0].project), len(layers[0].up))
        sizes = (batch, len(layers), d_model, heads, *widths, vocab, d_model**0.5)
        tokens, logits = torch.zeros(batch, dtype=torch.int64), embedding.new_empty(batch, vocab)
        self._tokens, self._logits = tokens.numpy(), logits.numpy()
        rest = (embedding.detach().contiguous(), norm.detach(), tokens, logits)
        # The two copies of the state take turns to be read and written.
        self._calls = [
            (*sizes, _pointers(weights, old, new), *rest)
            for old, new in ((first, second), (second, first))
        ]

    def __call__(self, tokens: Sequence[int]) -> npt.NDArray[np.float32]:
        """The logits [B, vocab] after one more token in each row, valid until the next call."""
        if not 0 <= min(tokens) <= max(tokens) < self._logits.shape[1]:
            raise IndexError(f"The tokens {tokens} are not all in the vocabulary.")
        self._tokens[:] = tokens
        kernels.call("decode_token", *self._calls[0])
        self._calls.reverse()
        return self._logits


def _pointers(*columns: list[list[Tensor]]) -> Tensor:
    rows = zip(*columns, strict=True)
    return torch.tensor([[x.data_ptr() for part in row for x in part] for row in rows])
