"""The weights that join recall to a network: one path into it, and a gate on its way out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweight._model.shape import Shape
from fastweight._ops.linear import linear
from fastweight._recall.blend import FEATURES, blend
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.gate import CONTEXT, HIDDEN, new_gate_weights
from fastweight._recall.lookup import SUMMARY, Evidence


class RecallLayer(nn.Module):
    spelling: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.trust = nn.Parameter(torch.zeros(FEATURES))
        self.into = nn.Parameter(torch.zeros(shape.d_model, shape.d_model + SUMMARY))
        scale = 0.3 * shape.d_model**-0.5
        self.context = nn.Parameter(scale * torch.randn(HIDDEN + 1, shape.d_model))
        self.gate = nn.Parameter(new_gate_weights(shape.vocab_size))
        self.register_buffer("spelling", torch.zeros(shape.vocab_size, 2, dtype=torch.int64))

    def forward(self, embedding: Tensor, evidence: Evidence) -> Tensor:
        """What is added to the embeddings of the tokens."""
        return linear(blend(embedding, self.trust, evidence), self.into)

    def empty_document(self) -> DocumentMemory:
        return DocumentMemory(self.spelling.cpu().numpy())

    def extend_head(self, head: Tensor) -> Tensor:
        """The head as the gate's operations take it."""
        return torch.cat([head, F.pad(self.context, (0, 0, 0, CONTEXT - len(self.context)))])
