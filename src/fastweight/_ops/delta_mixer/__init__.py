"""All of the delta mixer between its two projections."""

from torch import Tensor

from fastweight._ops.delta_mixer import cpu, cuda, portable
from fastweight._ops.delta_mixer.portable import HEAD_SIZE, TAPS
from fastweight._ops.forms import Forms

__all__ = ["HEAD_SIZE", "TAPS", "mix"]

_FORMS = Forms(portable.mix, cpu.mix, cuda.mix)


def mix(
    projected: Tensor,
    taps: Tensor,
    gate_bias: Tensor,
    resets: Tensor,
    history: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    return _FORMS.pick(projected, taps)(projected, taps, gate_bias, resets, history, state)
