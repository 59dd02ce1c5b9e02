"""How recall changes the network's prediction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweight._ops.forms import Forms
from fastweight._ops.triton_support import checked_on_first_use, with_check_of
from fastweight._recall.compiled import is_compiled
from fastweight._recall.gate import cpu, portable
from fastweight._recall.lookup import Evidence, no_evidence
from fastweight._recall.spec import FIRST_SPEC, RecallSpec


def _with_triton(form: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def on_cuda(*inputs: Any) -> Tensor:
        from fastweight._recall.gate.cuda import SparseStep

        return form(*inputs, SparseStep)

    return on_cuda


def _example(random: Callable[..., Tensor]) -> list[Any]:
    rows, vocab, spec = 70, 600, FIRST_SPEC  # The kernels that are checked serve any spec.
    ranked = random(1, rows, vocab).argsort().int()
    candidates, recent = ranked[..., : spec.candidates], ranked[..., 8 : 8 + spec.recent]
    evidence = no_evidence(spec, 1, rows)._replace(candidates=candidates, recent=recent)
    targets = ranked[0, :, ::5].diagonal().long()[None]  # Candidates, recent tokens and others.
    weights = 0.1 * random(spec.gate_size(vocab))
    hidden, head = random(1, rows, 16), random(vocab + spec.gate_rows, 16)
    return [hidden, head, weights, spec, evidence, targets]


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
    hidden: Tensor, head: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence
) -> Tensor:
    """The next token's log-probabilities [..., vocab], which sum to 1."""
    fits = is_compiled(spec) and not torch.is_grad_enabled()
    return _LOG_PROBS.pick(hidden, head, weights, fits=fits)(hidden, head, weights, spec, evidence)


def gated_loss(
    hidden: Tensor,
    head: Tensor,
    weights: Tensor,
    spec: RecallSpec,
    evidence: Evidence,
    targets: Tensor,
) -> Tensor:
    """The summed cross-entropy, a few rows at a time."""
    form = _SUM.pick(hidden, head, weights, fits=is_compiled(spec))
    return form(hidden, head, weights, spec, evidence, targets)


def gated_token_losses(
    hidden: Tensor,
    head: Tensor,
    weights: Tensor,
    spec: RecallSpec,
    evidence: Evidence,
    targets: Tensor,
) -> Tensor:
    """Each target's cross-entropy, without a gradient."""
    form = _EACH.pick(hidden, head, weights, fits=is_compiled(spec))
    return form(hidden, head, weights, spec, evidence, targets)
