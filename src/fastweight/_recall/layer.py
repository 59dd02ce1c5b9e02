"""The weights that join recall to a network: one path into it, and a gate on its way out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweight._ops.linear import linear
from fastweight._recall.blend import blend
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.gate.portable import new_gate_weights
from fastweight._recall.lookup import Evidence
from fastweight._recall.spec import RecallSpec


class RecallLayer(nn.Module):
    spelling: Tensor

    def __init__(self, spec: RecallSpec, d_model: int, vocab_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.trust = nn.Parameter(torch.zeros(spec.feature_size))
        self.into = nn.Parameter(torch.zeros(d_model, d_model + spec.summary_size))
        scale = 0.3 * d_model**-0.5
        self.context = nn.Parameter(scale * torch.randn(spec.gate_units + 1, d_model))
        self.gate = nn.Parameter(new_gate_weights(spec, vocab_size))
        self.register_buffer("spelling", torch.zeros(vocab_size, spec.spelling_columns).long())

    def forward(self, embedding: Tensor, evidence: Evidence) -> Tensor:
        """What is added to the embeddings of the tokens."""
        return linear(blend(embedding, self.trust, self.spec, evidence), self.into)

    def empty_document(self) -> DocumentMemory:
        return DocumentMemory(self.spec, self.spelling.cpu().numpy())

    def extend_head(self, head: Tensor) -> Tensor:
        """The head as the gate's operations take it."""
        padding = self.spec.gate_rows - len(self.context)
        return torch.cat([head, F.pad(self.context, (0, 0, 0, padding))])
