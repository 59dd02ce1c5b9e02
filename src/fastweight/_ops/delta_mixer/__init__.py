"""All of the delta mixer between its two projections."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweight._ops.delta_mixer import cpu, portable
from fastweight._ops.delta_mixer.portable import HEAD_SIZE, TAPS
from fastweight._ops.forms import Forms
from fastweight._ops.kernels import constant_when_compiled
from fastweight._ops.triton_support import agrees

__all__ = ["HEAD_SIZE", "TAPS", "mix"]


def mix(
    projected: Tensor,
    taps: Tensor,
    gate_bias: Tensor,
    resets: Tensor,
    history: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    return _FORMS.pick(projected, taps)(projected, taps, gate_bias, resets, history, state)


def _on_cuda(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    from fastweight._ops.delta_mixer import cuda

    projected, state = inputs[0], inputs[-1]
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    if _is_sound(projected.device, projected.dtype, state.shape[1], is_training):
        return cuda.mix(*inputs)
    return portable.mix(*inputs)


@constant_when_compiled
def _is_sound(device: torch.device, dtype: torch.dtype, heads: int, is_training: bool) -> bool:
    return _check_kernels(device, dtype, heads, is_training)


@functools.cache
def _check_kernels(device: torch.device, dtype: torch.dtype, heads: int, is_training: bool) -> bool:
    """Triton compiles anew for each type and number of heads, so each gets its own check."""
    from fastweight._ops.delta_mixer import cuda

    def example(generator: torch.Generator) -> list[Tensor]:
        random = functools.partial(
            torch.randn, generator=generator, dtype=torch.float32, device="cpu"
        )
        width, length = heads * HEAD_SIZE, 77
        projected, taps = random(2, length, 4 * width + 2 * heads), random(TAPS, 3 * width)
        # Keys resemble queries, since the output's norm magnifies rounding where q·k is near 0.
        projected[..., width : 2 * width].lerp_(projected[..., :width], 0.7)
        taps[:, width : 2 * width] = taps[:, :width]
        gate_bias = random(2 * heads) + 2
        states = random(2, TAPS - 1, 3 * width), random(2, heads, HEAD_SIZE, HEAD_SIZE)
        return [projected.to(dtype), taps, gate_bias, random(2, length) > 2, *states]

    return agrees("The delta mixer", cuda.mix, portable.mix, example, device, is_training)


_FORMS = Forms[Callable[..., tuple[Tensor, Tensor, Tensor]]](portable.mix, cpu.mix, _on_cuda)
