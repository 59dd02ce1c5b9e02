"""The delta mixer on CUDA: the portable form around the fastest rule that passes its check."""

from torch import Tensor

from fastweight._ops.delta_mixer import portable
from fastweight._ops.delta_rule.cuda import fastest_rule


def mix(
    projected: Tensor,
    taps: Tensor,
    gate_bias: Tensor,
    resets: Tensor,
    history: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    return portable.mix(projected, taps, gate_bias, resets, history, state, fastest_rule(projected))
