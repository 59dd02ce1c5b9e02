"""What recall feeds into the network, in plain PyTorch."""

import torch
from torch import Tensor

from fastweight._ops.linear.portable import compute_dtype, embed
from fastweight._recall.lookup.portable import Evidence
from fastweight._recall.spec import RecallSpec


def hit_features(hits: Tensor, spec: RecallSpec, dtype: torch.dtype) -> Tensor:
    """[..., feature_size] for each candidate, slot after slot."""
    count, counted, later, distance_bits = hits.to(dtype).unbind(-1)
    features = {
        "count": count.log1p(),
        "share": count / counted.clamp(min=1),
        "lateness": (count > 0) / (1 + later),
        "distance": distance_bits / 16,
    }
    return torch.stack([features[name] for name in spec.features], -1).flatten(-2)


def blend(embedding: Tensor, trust: Tensor, spec: RecallSpec, evidence: Evidence) -> Tensor:
    """[..., d + summary]: a weighted sum of the first candidates' embeddings, and the summary."""
    candidates = evidence.candidates[..., : spec.blended]
    features = hit_features(evidence.hits[..., : spec.blended, :, :], spec, trust.dtype)
    weights = torch.sigmoid((features * trust).sum(-1) - 1) * (candidates >= 0)
    vectors = embed(candidates.clamp(min=0), embedding)
    blended = (weights[..., None] * vectors).sum(-2) * embedding.shape[1] ** 0.5
    return torch.cat([blended, evidence.summary.to(blended.dtype)], -1).to(compute_dtype(embedding))
