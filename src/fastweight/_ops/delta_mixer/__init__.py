"""All of the delta mixer between its two projections."""

import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from fastweight._ops.delta_mixer import cpu, portable
from fastweight._ops.delta_mixer.portable import HEAD_SIZE, TAPS, Results
from fastweight._ops.forms import Forms
from fastweight._ops.kernels import constant_when_compiled
from fastweight._ops.triton_support import agrees

__all__ = ["HEAD_SIZE", "TAPS", "mix"]

# fla subtracts running sums of the gate, so a reset cannot be -inf. This leaves 1e-13 of the state.
_LOG_FORGET_FLOOR = -30.0


def mix(projected: Tensor, taps: Tensor, *rest: Tensor) -> Results:
    """The arguments are those of `portable.mix`."""
    return _FORMS.pick(projected, taps)(projected, taps, *rest)


def _fla_rule(
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_forget: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta rule by the kernels of flash-linear-attention (fla), if that is installed."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, state = chunk_gated_delta_rule(
        q=q.bfloat16(),
        k=k.bfloat16(),
        v=v.bfloat16(),
        g=log_forget.clamp(min=_LOG_FORGET_FLOOR),
        beta=rate,
        scale=1.0,
        initial_state=state,
        output_final_state=True,
    )
    return out.to(v.dtype), state


def _fused(*inputs: Tensor) -> Results:
    from fastweight._ops.delta_mixer import cuda

    return cuda.mix(*inputs)


_ON_CUDA: dict[str, Callable[..., Results]] = {
    "The delta mixer": _fused,
    "fla": functools.partial(portable.mix, rule=_fla_rule),
    "portable": portable.mix,
}


def _on_cuda(*inputs: Tensor) -> Results:
    projected, heads = inputs[0], inputs[-1].shape[1]
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return _ON_CUDA[_chosen(projected.device, projected.dtype, heads, is_training)](*inputs)


@constant_when_compiled
def _chosen(device: torch.device, dtype: torch.dtype, heads: int, is_training: bool) -> str:
    return _first_sound_form(device, dtype, heads, is_training)


@functools.cache
def _first_sound_form(
    device: torch.device, dtype: torch.dtype, heads: int, is_training: bool
) -> str:
    """Triton compiles anew for each type and number of heads, so each gets its own check."""

    def example(random: Callable[..., Tensor]) -> list[Tensor]:
        width, length = heads * HEAD_SIZE, 77
        projected, taps = random(2, length, 4 * width + 2 * heads), random(TAPS, 3 * width)
        # Keys resemble queries, since the output's norm magnifies rounding where q·k is near 0.
        projected[..., width : 2 * width].lerp_(projected[..., :width], 0.7)
        taps[:, width : 2 * width] = taps[:, :width]
        gate_bias = random(2 * heads) + 2
        states = random(2, TAPS - 1, 3 * width), random(2, heads, HEAD_SIZE, HEAD_SIZE)
        return [projected.to(dtype), taps, gate_bias, random(2, length) > 2, *states]

    has_fla = dtype == torch.bfloat16 and importlib.util.find_spec("fla") is not None
    for name in ("The delta mixer", "fla")[: 1 + has_fla]:
        if agrees(name, _ON_CUDA[name], portable.mix, example, device, is_training):
            return name
    return "portable"


_FORMS = Forms[Callable[..., Results]](portable.mix, cpu.mix, _on_cuda)
