"""How recall changes the network's prediction, in plain PyTorch.

The `head` here has the spec's `gate_rows` more than the vocabulary, so that one product gives both
the logits and the gate's `context`, which is what it knows of the network's features.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweight._ops.head.portable import ChunkedLoss, LossWithGradients, as_rows, logit_rows
from fastweight._ops.linear.portable import without_autocast
from fastweight._recall.blend.portable import hit_features
from fastweight._recall.lookup.portable import Evidence
from fastweight._recall.spec import RecallSpec

RECENCY_SCALE = 4
"""Lets Adam's small steps reach a useful boost within a short run."""


class GateWeights(NamedTuple):
    """Views of the one vector that is trained, stored and given to the kernel."""

    by_feature: Tensor
    """This and the next two lead into the hidden units."""
    by_summary: Tensor
    by_log_prob: Tensor
    out: Tensor
    """To the logarithms of the multiple that a candidate keeps, and of what is added to it."""
    out_bias: Tensor
    recency: Tensor
    """The boost for each place among the recent tokens."""
    gains: Tensor
    """Each token's factor on that boost."""

    @property
    def added_bias(self) -> Tensor:
        return self.out_bias[1]


def named_weights(weights: Tensor, spec: RecallSpec) -> GateWeights:
    shapes = spec.gate_shapes(vocab_size=len(weights) - spec.gate_size(0))
    parts = weights.split([math.prod(shape) for shape in shapes.values()])
    return GateWeights(**{x: part.view(shapes[x]) for x, part in zip(shapes, parts, strict=True)})


def new_gate_weights(spec: RecallSpec, vocab_size: int) -> Tensor:
    """They keep each candidate's probability, add a little to it, and favour no recent token."""
    weights = torch.zeros(spec.gate_size(vocab_size))
    parts = named_weights(weights, spec)
    for part, scale in (parts.by_feature, 0.6), (parts.by_summary, 0.03), (parts.by_log_prob, 0.3):
        part.normal_().mul_(scale)
    parts.added_bias.fill_(-4.0)
    parts.gains.fill_(1)
    return weights


def log_probs(
    hidden: Tensor, head: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence
) -> Tensor:
    return log_probs_of_values(hidden @ head.T, weights, spec, evidence)


def log_probs_of_values(
    values: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence
) -> Tensor:
    dtype = torch.promote_types(weights.dtype, torch.float32)
    parts, vocab = named_weights(weights.to(dtype), spec), values.shape[-1] - spec.gate_rows
    logits, context = values.to(dtype).split([vocab, spec.gate_rows], -1)

    def scattered(base: Tensor, tokens: Tensor, new: Tensor) -> Tensor:
        """The padding of `tokens` goes to a column that is dropped."""
        places = torch.where(tokens < 0, vocab, tokens).long()
        return F.pad(base, (0, 1)).scatter(-1, places, new)[..., :vocab]

    with without_autocast(values):
        boost = recency_boost(context, parts, spec)
        boost = scattered(torch.zeros_like(logits), evidence.recent, boost)
        own = (logits + boost * parts.gains).log_softmax(-1)
        of_candidates = own.gather(-1, evidence.candidates.clamp(min=0).long())
        scores = candidate_scores(of_candidates, context, parts, spec, evidence)
        return scattered(own, evidence.candidates, scores).log_softmax(-1)


def recency_boost(context: Tensor, weights: GateWeights, spec: RecallSpec) -> Tensor:
    """For each place among the recent tokens: [..., recent]."""
    return RECENCY_SCALE * (1 + context[..., spec.gate_units, None]) * weights.recency


def candidate_scores(
    own: Tensor, context: Tensor, weights: GateWeights, spec: RecallSpec, evidence: Evidence
) -> Tensor:
    """In logarithms: a candidate keeps a multiple of its own probability, and gets some more."""
    own = own.clamp(min=spec.floor)
    shared = context[..., : spec.gate_units] + evidence.summary.to(own.dtype) @ weights.by_summary
    units = hit_features(evidence.hits, spec, own.dtype) @ weights.by_feature + shared[..., None, :]
    units = F.relu(units + (own[..., None] / 4 + 1) * weights.by_log_prob)
    log_multiple, log_added = F.linear(units, weights.out, weights.out_bias).unbind(-1)
    return torch.logaddexp(own + log_multiple, log_added)


def _losses(
    values: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence, targets: Tensor
) -> Tensor:
    predicted = log_probs_of_values(values, weights, spec, evidence)
    chosen = predicted.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    return torch.where(targets >= 0, -chosen, 0.0)


class GateStep:
    """Takes the place of the cross-entropy in a `ChunkedLoss`, for one chunk after another."""

    is_fused = False

    def __init__(self, head: Tensor, weights: Tensor, spec: RecallSpec, evidence: Evidence) -> None:
        size = logit_rows(head.shape[0], head.device, self.is_fused)
        self._chunks = zip(*(each.split(size) for each in evidence), strict=True)
        self.weights, self.spec, self.grad_weights = weights, spec, torch.zeros_like(weights)

    def __call__(self, values: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
        return self.apply(values, Evidence(*next(self._chunks)), targets, with_gradient)

    def apply(
        self, values: Tensor, evidence: Evidence, targets: Tensor, with_gradient: bool
    ) -> Tensor:
        if not with_gradient:
            return _losses(values, self.weights, self.spec, evidence, targets)
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in (values, self.weights)]
            losses = _losses(leaves[0], leaves[1], self.spec, evidence, targets)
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
    spec: RecallSpec,
    evidence: Evidence,
    targets: Tensor,
    step_type: type[GateStep] = GateStep,
) -> Tensor:
    def sum_and_gradients(rows: Tensor, head: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        step = step_type(head, weights, spec, flattened(evidence))
        form = ChunkedLoss(torch.mm, step, step.is_fused)
        return *form.sum_and_gradients(rows, head, targets.flatten()), step.grad_weights

    return LossWithGradients.apply(as_rows(hidden), head, weights, sum_and_gradients)


@torch.no_grad()
def gated_token_losses(
    hidden: Tensor,
    head: Tensor,
    weights: Tensor,
    spec: RecallSpec,
    evidence: Evidence,
    targets: Tensor,
    step_type: type[GateStep] = GateStep,
) -> Tensor:
    step = step_type(head, weights, spec, flattened(evidence))
    form = ChunkedLoss(torch.mm, step, step.is_fused)
    return form.losses(as_rows(hidden), head, targets.flatten()).view(targets.shape)
