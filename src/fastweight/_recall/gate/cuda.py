"""The gated loss with two Triton passes over the logits, in place of a dozen in float32.

Recall changes few logits: those of the candidates and of the recent tokens. They and the target's
are taken out, and all the others matter only through their log-sum-exp. What is left is small.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastweight._ops.linear.portable import embed, without_autocast
from fastweight._ops.triton_math import row_settings, softmax_terms
from fastweight._ops.triton_support import on_device_of
from fastweight._recall.gate.portable import (
    GateStep,
    candidate_scores,
    named_weights,
    recency_boost,
)
from fastweight._recall.lookup.portable import Evidence
from fastweight._recall.spec import RecallSpec

_ABSENT = -6e4  # A logit that counts for nothing. Float16 holds it, and it makes no NaN.


@triton.jit
def log_sum_exp_of_row(
    values: tl.tensor, totals: tl.tensor, ROW: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Of the first SIZE values."""
    row = values + tl.program_id(0).to(tl.int64) * ROW
    highest, total = softmax_terms(row, SIZE, BLOCK)
    tl.store(totals + tl.program_id(0), highest + tl.log(total))


@triton.jit
def log_sum_exp_backward(
    values: tl.tensor, totals: tl.tensor, grad_totals: tl.tensor, ROW: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites the values with their gradient."""
    row = values + tl.program_id(0).to(tl.int64) * ROW
    total, grad = tl.load(totals + tl.program_id(0)), tl.load(grad_totals + tl.program_id(0))
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(row + columns, columns < SIZE, -float("inf")).to(tl.float32)
        tl.store(row + columns, grad * tl.exp(x - total), columns < SIZE)


def _launch(kernel: triton.JITFunction, values: Tensor, vocab: int, *by_row: Tensor) -> None:
    rows, width = values.shape
    with on_device_of(values):
        kernel[(rows,)](values, *by_row, width, **row_settings(vocab))


class SparseStep(GateStep):
    is_fused = True

    def apply(
        self, values: Tensor, evidence: Evidence, targets: Tensor, with_gradient: bool
    ) -> Tensor:
        vocab = values.shape[1] - self.spec.gate_rows
        candidates, recent = evidence.candidates.long(), evidence.recent.long()
        is_target = (candidates == targets[:, None]) & (candidates >= 0)
        listed = torch.cat(
            [candidates, targets[:, None].masked_fill(is_target.any(1, True), -1)], 1
        )
        is_recent = (listed[..., None] == recent[:, None]) & (listed >= 0)[..., None]
        # Each token once. The absent ones go to the last column, which is only padding.
        tokens = torch.cat([listed, recent.masked_fill(is_recent.any(1), -1)], 1)
        columns = tokens.masked_fill(tokens < 0, values.shape[1] - 1)
        taken = values.gather(1, columns).float()
        context = values[:, vocab:].to(torch.float32, copy=True)
        rest = taken.new_empty(len(values))
        _launch(log_sum_exp_of_row, values.scatter_(1, columns, _ABSENT), vocab, rest)

        leaves = [
            x.detach().requires_grad_(with_gradient) for x in (rest, taken, context, self.weights)
        ]
        with torch.set_grad_enabled(with_gradient), without_autocast(values):
            losses = _losses(leaves, self.spec, evidence, tokens < 0, is_recent, is_target)
            total = (losses := torch.where(targets >= 0, losses, 0.0)).sum()
        if with_gradient:
            grad_rest, grad_taken, grad_context, grad_weights = torch.autograd.grad(total, leaves)
            _launch(log_sum_exp_backward, values, vocab, rest, grad_rest.contiguous())
            values.scatter_(1, columns, grad_taken.to(values.dtype))
            values[:, vocab:] = grad_context
            self.grad_weights += grad_weights
        return losses.detach()


def _losses(
    leaves: list[Tensor],
    spec: RecallSpec,
    evidence: Evidence,
    is_absent: Tensor,
    is_recent: Tensor,
    is_target: Tensor,
) -> Tensor:
    # `taken` has the logits of the candidates, then the target's, then the recent tokens'.
    rest, taken, context, vector = leaves
    weights = named_weights(vector, spec)
    count = spec.candidates
    gains = embed(evidence.recent.clamp(min=0), weights.gains[:, None])[..., 0]
    boost = recency_boost(context, weights, spec) * gains
    boost = torch.cat([torch.where(is_recent, boost[:, None], 0.0).sum(-1), boost], 1)
    logits = torch.cat([(taken + boost).masked_fill(is_absent, _ABSENT), rest[:, None]], 1)
    own = logits.log_softmax(1)
    scores = candidate_scores(own[:, :count], context, weights, spec, evidence)
    scores = scores.masked_fill(is_absent[:, :count], _ABSENT)
    chosen = torch.where(
        is_target.any(1), torch.where(is_target, scores, 0.0).sum(1), own[:, count]
    )
    return torch.cat([scores, own[:, count:]], 1).logsumexp(1) - chosen
