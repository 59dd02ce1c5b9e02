"""Faster forms of the delta rule on CUDA, each used only after it agrees with the reference."""

import functools
import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._ops.delta_rule import portable, reference
from fastweight._progress import log

# fla subtracts running sums of the gate, so a reset cannot be -inf. This leaves 1e-13 of the state.
_LOG_FORGET_FLOOR = -30.0
# The candidates may round to bfloat16, which has 8 bits of precision.
_TOLERANCE = 0.03

_compile = False


def allow_compiling(allowed: bool) -> None:
    """Compiling takes about a minute, so only a trainer that expects a long run turns it on."""
    global _compile
    _compile = allowed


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


def _results(rule: portable.Rule, device: torch.device) -> list[Tensor]:
    """The output, final state and every gradient on a fixed problem with an odd length."""
    generator = torch.Generator().manual_seed(0)
    size = 32
    q, k, v, weights = torch.randn(4, 2, 77, 2, size, generator=generator)
    rate, forget = torch.randn(2, 2, 77, 2, generator=generator)
    state = torch.randn(2, 2, size, size, generator=generator)
    log_forget = F.logsigmoid(forget + 3)
    log_forget[0, 40] = -torch.inf
    q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    inputs = [x.to(device).requires_grad_() for x in (q, k, v, rate.sigmoid(), log_forget, state)]
    out, final = rule(*inputs)
    grads = torch.autograd.grad((out * weights.to(device)).sum() + final.sum(), inputs)
    return [x.detach().cpu() for x in (out, final, *grads)]


def passes_check(name: str, rule: portable.Rule, device: torch.device) -> bool:
    try:
        without_autocast = torch.autocast(device.type, enabled=False)
        with torch.inference_mode(False), torch.enable_grad(), without_autocast:
            expected = _results(reference.delta_rule, torch.device("cpu"))
            found = _results(rule, device)
        errors = [(x - y).norm() / y.norm() for x, y in zip(found, expected, strict=True)]
        error = float(torch.stack(errors).max())
        if error <= _TOLERANCE:
            return True
        problem = f"differs from the reference by {error:.1%}"
    except Exception as failure:  # Triton and the compiler raise types of their own.
        problem = f"failed ({type(failure).__name__}: {failure})"
    log.warning("%s %s, so a slower form of the update rule is used.", name, problem)
    return False


@functools.cache
def _choose(device: torch.device, is_bfloat16: bool, compile: bool) -> portable.Rule:
    has_fla = is_bfloat16 and importlib.util.find_spec("fla") is not None
    if has_fla and passes_check("fla's kernel", fla_rule, device):
        return fla_rule
    if compile:
        compiled = torch.compile(portable.delta_rule, dynamic=False)
        if passes_check("The compiled form", compiled, device):
            return compiled
    return portable.delta_rule


def fastest_rule(projected: Tensor) -> portable.Rule:
    # Only training has the few fixed shapes that make compiling pay.
    compile = _compile and projected.requires_grad
    return _choose(projected.device, projected.dtype == torch.bfloat16, compile)
