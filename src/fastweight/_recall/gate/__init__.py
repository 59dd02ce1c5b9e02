"""How recall changes the network's prediction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.triton_support import checked_on_first_use, with_check_of
from fastweight._recall.gate import cpu, portable
from fastweight._recall.gate.cpu import bind_gate
from fastweight._recall.gate.portable import ADDED_BIAS, CONTEXT, HIDDEN, new_gate_weights
from fastweight._recall.lookup import Evidence, no_evidence

__all__ = [
    "ADDED_BIAS",
    "CONTEXT",
    "HIDDEN",
    "bind_gate",
    "gated_loss",
    "gated_token_losses",
    "log_probs",
    "new_gate_weights",
]


def _with_triton(form: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def on_cuda(*inputs: Any) -> Tensor:
        from fastweight._recall.gate.cuda import SparseStep

        return form(*inputs, SparseStep)

    return on_cuda


def _example(random: Callable[..., Tensor]) -> list[Any]:
    rows, vocab = 70, 600
    found, ranked = no_evidence(1, rows), random(1, rows, vocab).argsort().int()
    candidates, recent = (
        ranked[..., : found.candidates.shape[-1]],
        ranked[..., 8 : 8 + found.recent.shape[-1]],
    )
    evidence = found._replace(candidates=candidates, recent=recent)
    targets = ranked[0, :, ::5].diagonal().long()[None]  # Candidates, recent tokens and others.
    weights = 0.1 * random(sum(portable.SIZES) + vocab)
    return [random(1, rows, 16), random(vocab + CONTEXT, 16), weights, -8.0, evidence, targets]


_GATE = "Recall's gate"
_LOG_PROBS = Forms(portable.log_probs, cpu.log_probs)
_SUM = Forms[Callable[..., Tensor]](
    portable.gated_loss,
    cpu.gated_loss,
    checked_on_first_use(_GATE, _with_triton(portable.gated_loss), portable.gated_loss, _example),
)
_EACH = Forms[Callable[..., Tensor]](
    portable.gated_token_losses,
    cpu.gated_token_losses,
    with_check_of(_GATE, _with_triton(portable.gated_token_losses), portable.gated_token_losses),
)


def log_probs(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, evidence: Evidence
) -> Tensor:
    """The next token's log-probabilities [..., vocab], which sum to 1."""
    form = _LOG_PROBS.pick(hidden, head, weights, fits=not torch.is_grad_enabled())
    return form(hidden, head, weights, floor, evidence)


def gated_loss(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, evidence: Evidence, targets: Tensor
) -> Tensor:
    """The summed cross-entropy, a few rows at a time."""
    return _SUM.pick(hidden, head, weights)(hidden, head, weights, floor, evidence, targets)


def gated_token_losses(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, evidence: Evidence, targets: Tensor
) -> Tensor:
    """Each target's cross-entropy, without a gradient."""
    return _EACH.pick(hidden, head, weights)(hidden, head, weights, floor, evidence, targets)
