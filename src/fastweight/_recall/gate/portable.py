"""How recall changes the network's prediction, in plain PyTorch.

The `head` here has CONTEXT rows more than the vocabulary, so that one product gives both the logits
and what the gate knows of the network's features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._ops.head.portable import ChunkedLoss, LossWithGradients, as_rows, logit_rows
from fastweight._ops.linear.portable import without_autocast
from fastweight._recall.blend.portable import FEATURES, hit_features
from fastweight._recall.lookup.portable import RECENT, SUMMARY, Evidence

HIDDEN = 32
CONTEXT = 40
"""One for each hidden unit, one for the strength of recency, and padding for matrix units."""
RECENCY_SCALE = 4
"""Lets Adam's small steps reach a useful boost within a short run."""
SHAPES = ((FEATURES, HIDDEN), (SUMMARY, HIDDEN), (HIDDEN,), (2, HIDDEN), (2,), (RECENT,))
"""Of the parts of the gate's vector of `weights`. A recency gain for each token follows them."""
SIZES = [torch.Size(shape).numel() for shape in SHAPES]
ADDED_BIAS = sum(SIZES[:5]) - 1
"""The place of the bias of the logarithm of what is added to a candidate's probability."""


def new_gate_weights(vocab_size: int) -> Tensor:
    """They keep each candidate's probability, add e⁻⁶ to it, and favour no recent token."""
    by_feature, by_summary, by_log_prob, out, _, recency = SIZES
    inputs = (
        0.3 * torch.randn(by_feature),
        0.03 * torch.randn(by_summary),
        0.3 * torch.randn(by_log_prob),
    )
    outputs = torch.zeros(out + 1), torch.full((1,), -6.0)
    return torch.cat([*inputs, *outputs, torch.zeros(recency), torch.ones(vocab_size)])


def log_probs(
    hidden: Tensor, head: Tensor, weights: Tensor, floor: float, evidence: Evidence
) -> Tensor:
    return log_probs_of_values(hidden @ head.T, weights, floor, evidence)


def log_probs_of_values(
    values: Tensor, weights: Tensor, floor: float, evidence: Evidence
) -> Tensor:
    dtype, vocab = torch.promote_types(weights.dtype, torch.float32), values.shape[-1] - CONTEXT
    weights = weights.to(dtype)
    logits, context = values.to(dtype).split([vocab, CONTEXT], -1)

    def scattered(base: Tensor, tokens: Tensor, new: Tensor) -> Tensor:
        """The padding of `tokens` goes to a column that is dropped."""
        places = torch.where(tokens < 0, vocab, tokens).long()
        return F.pad(base, (0, 1)).scatter(-1, places, new)[..., :vocab]

    with without_autocast(values):
        boost, gains = recency_boost(context, weights)
        boost = scattered(torch.zeros_like(logits), evidence.recent, boost)
        own = (logits + boost * gains).log_softmax(-1)
        of_candidates = own.gather(-1, evidence.candidates.clamp(min=0).long())
        scores = candidate_scores(of_candidates, context, weights, floor, evidence)
        return scattered(own, evidence.candidates, scores).log_softmax(-1)


def recency_boost(context: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each place among the recent tokens [..., RECENT], and each token's gain on it [vocab]."""
    recency, gains = weights[sum(SIZES[:-1]) : sum(SIZES)], weights[sum(SIZES) :]
    return RECENCY_SCALE * (1 + context[..., HIDDEN, None]) * recency, gains


def candidate_scores(
    own: Tensor, context: Tensor, weights: Tensor, floor: float, evidence: Evidence
) -> Tensor:
    """In logarithms: a candidate keeps a multiple of its own probability, and gets some more."""
    parts = weights[: sum(SIZES)].split(SIZES)
    by_feature, by_summary, by_log_prob, out, out_bias, _ = map(Tensor.view, parts, SHAPES)
    own = own.clamp(min=floor)
    shared = context[..., :HIDDEN] + evidence.summary.to(own.dtype) @ by_summary
    units = hit_features(evidence.hits, own.dtype) @ by_feature + shared[..., None, :]
    units = F.relu(units + (own[..., None] / 4 + 1) * by_log_prob)
    log_multiple, log_added = F.linear(units, out, out_bias).unbind(-1)
    return torch.logaddexp(own + log_multiple, log_added)


def _losses(
    values: Tensor, weights: Tensor, floor: float, evidence: Evidence, targets: Tensor
) -> Tensor:
    chosen = log_probs_of_values(values, weights, floor, evidence).gather(
        1, targets.clamp(min=0)[:, None]
    )[:, 0]
    return torch.where(targets >= 0, -chosen, 0.0)


class GateStep:
    """Takes the place of the cross-entropy in a `ChunkedLoss`, for one chunk after another."""

    is_fused = False

    def __init__(self, head: Tensor, weights: Tensor, floor: float, evidence: Evidence) -> None:
        size = logit_rows(head.shape[0], head.device, self.is_fused)
        self._chunks = zip(*(each.split(size) for each in evidence), strict=True)
        self.weights, self.floor, self.grad_weights = weights, floor, torch.zeros_like(weights)

    def __call__(self, values: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
        return self.apply(values, Evidence(*next(self._chunks)), targets, with_gradient)

    def apply(
        self, values: Tensor, evidence: Evidence, targets: Tensor, with_gradient: bool
    ) -> Tensor:
        if not with_gradient:
            return _losses(values, self.weights, self.floor, evidence, targets)
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in (values, self.weights)]
            losses = _losses(leaves[0], leaves[1], self.floor, evidence, targets)
            grad_values, grad_weights = torch.autograd.grad(losses.sum(), leaves)
        values.copy_(grad_values)
        self.grad_weights += grad_weights
        return losses.detach()


def flattened(evidence: Evidence) -> Evidence:
    last = evidence.candidates.ndim - 2
    return evidence.map(lambda each: each.flatten(0, last))


def gated_loss(
    hidden: Tensor,
    head: Tensor,
    weights: Tensor,
    floor: float,
    evidence: Evidence,
    targets: Tensor,
    step_type: type[GateStep] = GateStep,
) -> Tensor:
    def sum_and_gradients(rows: Tensor, head: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        step = step_type(head, weights, floor, flattened(evidence))
        form = ChunkedLoss(torch.mm, step, step.is_fused)
        return *form.sum_and_gradients(rows, head, targets.flatten()), step.grad_weights

    return LossWithGradients.apply(as_rows(hidden), head, weights, sum_and_gradients)


@torch.no_grad()
def gated_token_losses(
    hidden: Tensor,
    head: Tensor,
    weights: Tensor,
    floor: float,
    evidence: Evidence,
    targets: Tensor,
    step_type: type[GateStep] = GateStep,
) -> Tensor:
    step = step_type(head, weights, floor, flattened(evidence))
    form = ChunkedLoss(torch.mm, step, step.is_fused)
    return form.losses(as_rows(hidden), head, targets.flatten()).view(targets.shape)
