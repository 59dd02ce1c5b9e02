"""A causal convolution of each channel over a few tokens, which stops at resets."""

from collections.abc import Callable

from torch import Tensor

from fastweight._ops.convolution import cpu, portable
from fastweight._ops.convolution.portable import TAPS
from fastweight._ops.forms import Forms

__all__ = ["TAPS", "convolve"]

_FORMS = Forms[Callable[..., tuple[Tensor, Tensor]]](portable.convolve, cpu.convolve)


def convolve(
    x: Tensor, taps: Tensor, bias: Tensor, resets: Tensor, history: Tensor, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    form = _FORMS.pick(x, x, taps, backend="portable" if backend == "reference" else backend)
    return form(x, taps, bias, resets, history)
