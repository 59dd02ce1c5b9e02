"""The mixers that csrc/decode knows. Each has its fields in the order of its struct there."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastweight._ops.argument_checks import check, sizes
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


MixerWeights = DeltaWeights | MiniBatchWeights
MIXERS: tuple[tuple[type[MixerWeights], int], ...] = ((DeltaWeights, 2), (MiniBatchWeights, 4))
"""Each with the number of tensors in its state. The order is that of `Mixer` in the kernel."""
