"""The default network with recall."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastweight._model.network import Decoder, Logits, Network, Role, Weights
from fastweight._model.shape import recall_spec_of
from fastweight._model.state import State, join_states
from fastweight._model.ttt import TTTNetwork
from fastweight._ops.decode import AddedInput, TokenStep
from fastweight._optim.sharding import local, part_like
from fastweight._recall.blend import bind_blend
from fastweight._recall.contexts import Spelling
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.gate import (
    bind_gate,
    gated_loss,
    gated_token_losses,
    log_probs,
    named_weights,
)
from fastweight._recall.layer import RecallLayer
from fastweight._recall.lookup import Evidence, no_evidence
from fastweight._recall.spec import RecallSpec

# The bias of a new gate on a trained network. From scratch, a gate that is ajar learns sooner.
_SHUT = -12.0


@dataclasses.dataclass(frozen=True)
class RecalledFeatures:
    hidden: Tensor
    evidence: Evidence

    def __getitem__(self, positions: Any) -> "RecalledFeatures":
        return RecalledFeatures(self.hidden[positions], self.evidence.map(lambda x: x[positions]))


class RecallingNetwork(TTTNetwork):
    recall: RecallLayer

    def trained_roles(self) -> dict[str, Role]:
        return super().trained_roles() | {"recall.into": Role.MATRIX}

    def empty_document(self) -> DocumentMemory:
        return self.recall.empty_document()

    def learn_spelling(self, spelling: Spelling) -> None:
        self.recall.spelling.copy_(torch.from_numpy(spelling))

    def start_from(self, origin: Weights, source: Path) -> None:
        super().start_from(origin, source)
        if recall_spec_of(origin.shape) is None:
            gate = self.recall.gate  # It may be sharded.
            is_bias = torch.zeros(len(gate), dtype=torch.bool)
            named_weights(is_bias, self.recall.spec).added_bias.fill_(True)
            local(gate).detach().masked_fill_(part_like(is_bias, gate), _SHUT)

    def features_given(
        self, evidence: Evidence | None, tokens: Tensor, state: State, resets: Tensor
    ) -> tuple[RecalledFeatures, State]:
        evidence = (evidence or no_evidence(self.recall.spec, *tokens.shape)).to(tokens.device)
        hidden, state = self.features(tokens, state, resets, evidence)
        return RecalledFeatures(hidden, evidence), state

    def _gate_inputs(
        self, features: RecalledFeatures
    ) -> tuple[Tensor, Tensor, Tensor, RecallSpec, Evidence]:
        head = self.recall.extend_head(self.head)
        return features.hidden, head, self.recall.gate, self.recall.spec, features.evidence

    def logits(self, features: Any) -> Tensor:
        return log_probs(*self._gate_inputs(features))

    log_probs = logits
    token_and_subset_losses = Network.token_and_subset_losses

    def summed_loss(self, features: Any, targets: Tensor) -> Tensor:
        return gated_loss(*self._gate_inputs(features), targets)

    def token_losses(self, features: Any, targets: Tensor) -> Tensor:
        return gated_token_losses(*self._gate_inputs(features), targets)

    @torch.no_grad()
    def decoder(self, states: Sequence[State], evidence: Evidence | None = None) -> Decoder:
        if evidence is None or (layers := self._native_layers(len(states))) is None:
            return Network.decoder(self, states, evidence)
        recall, rows = self.recall, evidence.map(lambda each: each[:, 0])
        blended, blend = bind_blend(self.embedding, recall.trust, recall.spec, rows)
        head, added = recall.extend_head(self.head), AddedInput(blended, recall.into)
        step = TokenStep(head, self.norm, layers, join_states(states), added)
        gate = bind_gate(step.logits, recall.gate, recall.spec, rows)
        vocab_size = self.shape.vocab_size

        def decode(tokens: Sequence[int], parents: Sequence[int] | None = None) -> Logits:
            blend()
            values = step(tokens, parents)
            gate()
            return values[:, :vocab_size]

        return decode
