"""How recall changes the network's prediction."""

import torch
from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.recall_gate import cpu, portable
from fastweight._ops.recall_gate.cpu import bind_gate
from fastweight._ops.recall_gate.portable import ADDED_BIAS, CONTEXT, HIDDEN, new_gate_weights
from fastweight._ops.recall_lookup import Evidence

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

_LOG_PROBS = Forms(portable.log_probs, cpu.log_probs)
_SUM = Forms(portable.gated_loss, cpu.gated_loss)
_EACH = Forms(portable.gated_token_losses, cpu.gated_token_losses)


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
