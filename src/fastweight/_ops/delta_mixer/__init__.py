"""All of the delta mixer between its two projections."""

from torch import Tensor

from fastweight._ops import native
from fastweight._ops.delta_mixer import portable
from fastweight._ops.delta_mixer.portable import HEAD_SIZE, TAPS
from fastweight._ops.delta_rule import cuda
from fastweight._ops.delta_rule.portable import delta_rule

__all__ = ["HEAD_SIZE", "TAPS", "mix"]


def mix(
    projected: Tensor,
    taps: Tensor,
    gate_bias: Tensor,
    resets: Tensor,
    history: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    if native.handles(projected, taps):
        return native.mix(projected, taps, gate_bias, resets, history, state)
    rule = cuda.fastest_rule(projected) if projected.is_cuda else delta_rule
    return portable.mix(projected, taps, gate_bias, resets, history, state, rule)
