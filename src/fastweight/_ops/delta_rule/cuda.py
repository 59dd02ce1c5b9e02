"""The delta rule by the kernels of flash-linear-attention (fla), if that is installed."""

from torch import Tensor

# fla subtracts running sums of the gate, so a reset cannot be -inf. This leaves 1e-13 of the state.
_LOG_FORGET_FLOOR = -30.0


def fla_rule(
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_forget: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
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
