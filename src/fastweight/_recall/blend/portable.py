"""What recall feeds into the network, in plain PyTorch."""

import torch
from torch import Tensor

from fastweight._ops.linear.portable import compute_dtype, embed
from fastweight._recall.lookup.portable import SLOTS, Evidence

BLENDED = 4
FEATURES = 4 * SLOTS


def hit_features(hits: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., FEATURES] for each candidate: its count, its share, how late it is, and how far."""
    count, counted, later, distance_bits = hits.to(dtype).unbind(-1)
    share, lateness = count / counted.clamp(min=1), (count > 0) / (1 + later)
    return torch.stack([count.log1p(), share, lateness, distance_bits / 16], -1).flatten(-2)


def blend(embedding: Tensor, trust: Tensor, evidence: Evidence) -> Tensor:
    """[..., d + SUMMARY]: a weighted sum of the first candidates' embeddings, and the summary."""
    candidates = evidence.candidates[..., :BLENDED]
    features = hit_features(evidence.hits[..., :BLENDED, :, :], trust.dtype)
    weights = torch.sigmoid((features * trust).sum(-1) - 1) * (candidates >= 0)
    vectors = embed(candidates.clamp(min=0), embedding)
    blended = (weights[..., None] * vectors).sum(-2) * embedding.shape[1] ** 0.5
    return torch.cat([blended, evidence.summary.to(blended.dtype)], -1).to(compute_dtype(embedding))
