"""A frozen base, whose predictions pass through recall's gate. Only the gate is trained."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweight._model.network import Decoder, Logits, Network, Role
from fastweight._model.pretrained.base_files import CONFIDENCE, PretrainedShape
from fastweight._model.pretrained.frozen_base import Context, FrozenBase
from fastweight._model.ttt_network import RecalledFeatures
from fastweight._ops.head import logit_rows
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.gate.frozen_head import FrozenGate
from fastweight._recall.gate.portable import flattened, named_weights, new_gate_weights
from fastweight._recall.lookup import Evidence, no_evidence
from fastweight._recall.spelling import Spelling

Contexts = tuple[Context, ...]
"""The network's state, with one for each row."""


class PretrainedNetwork(Network):
    shape: PretrainedShape
    spelling: Tensor
    reach = None
    is_well_read = True

    def __init__(self, shape: PretrainedShape, base: FrozenBase) -> None:
        super().__init__()
        self.shape, self._base, spec = shape, base, shape.recall_spec
        self.context = nn.Parameter(torch.zeros(spec.gate_units + 1, shape.d_model + CONFIDENCE))
        # It has few steps in which to open.
        weights = new_gate_weights(spec, shape.vocab_size, added_bias=-4.0)
        # The first of the gate's weights are a matrix, which is kept apart for Muon.
        parts = named_weights(weights, spec)
        self.gate_inputs = nn.Parameter(torch.cat([parts.by_feature, parts.by_summary]))
        self.gate = nn.Parameter(weights[self.gate_inputs.numel() :].clone())
        self.register_buffer(
            "spelling", torch.zeros(shape.vocab_size, spec.spelling_columns).long()
        )

    def trained_roles(self) -> dict[str, Role]:
        return {"gate_inputs": Role.MATRIX}

    def count_parameters(self) -> int:
        return super().count_parameters() + self.shape.base_parameters

    def empty_document(self) -> DocumentMemory:
        return DocumentMemory(self.shape.recall_spec, self.spelling.cpu().numpy())

    def learn_spelling(self, spelling: Spelling) -> None:
        self.spelling.copy_(torch.from_numpy(spelling[:, : self.spelling.shape[1]]))

    def features(
        self, tokens: Tensor, state: Contexts | None, resets: Tensor
    ) -> tuple[Tensor, Contexts]:
        self._base.move_to(self.device)
        rows, contexts = [], []
        for context, documents in _rows(tokens, state, resets):
            outputs = []
            for opens, part in documents:
                hidden, context = self._base.read(None if opens else context, part)
                outputs.append(hidden)
            rows.append(torch.cat(outputs))
            assert context is not None
            contexts.append(Context(context.tokens) if self.training else context)
        return torch.stack(rows), tuple(contexts)

    def absorb(
        self, tokens: Tensor, state: Contexts | None, resets: Tensor, evidence: Evidence | None
    ) -> Contexts:
        contexts = []
        for context, documents in _rows(tokens, state, resets):
            for opens, part in documents:
                context = self._base.skip(None if opens else context, part)
            assert context is not None
            contexts.append(context)
        return tuple(contexts)

    def features_given(
        self, evidence: Evidence | None, tokens: Tensor, state: Contexts | None, resets: Tensor
    ) -> tuple[RecalledFeatures, Contexts]:
        hidden, state = self.features(tokens, state, resets)
        evidence = evidence or no_evidence(self.shape.recall_spec, *tokens.shape)
        return RecalledFeatures(hidden, evidence.to(tokens.device)), state

    def _chunks(self, features: RecalledFeatures) -> Iterator[tuple[slice, FrozenGate]]:
        """A few rows at a time, so that the full logits never exist."""
        hidden, evidence = features.hidden.flatten(0, -2), flattened(features.evidence)
        weights, spec = torch.cat([self.gate_inputs.flatten(), self.gate]), self.shape.recall_spec
        size = logit_rows(self.shape.vocab_size, hidden.device)
        if hidden.is_cpu:  # Past 32 MiB, the allocator would fault in new pages for each chunk.
            size //= 2
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = self._base.logits(hidden[rows])
            seen = torch.cat([F.normalize(hidden[rows].float(), dim=-1), _confidence(logits)], -1)
            context = F.pad(F.linear(seen, self.context), (0, spec.gate_rows - len(self.context)))
            found = evidence.map(operator.itemgetter(rows))
            yield rows, FrozenGate(logits, context, weights, spec, found)

    def logits(self, features: Any) -> Tensor:
        parts = [gate.log_probs() for _, gate in self._chunks(features)]
        return torch.cat(parts).unflatten(0, features.hidden.shape[:-1])

    log_probs = logits

    def summed_loss(self, features: Any, targets: Tensor) -> Tensor:
        parts = self._chunks(features)
        return torch.stack([x.summed_loss(targets.flatten()[rows]) for rows, x in parts]).sum()

    @torch.no_grad()
    def token_losses(self, features: Any, targets: Tensor) -> Tensor:
        parts = self._chunks(features)
        losses = [x.token_losses(targets.flatten()[rows]) for rows, x in parts]
        return torch.cat(losses).view(targets.shape)

    def join(self, states: Sequence[Contexts | None]) -> Any:
        return states[0] and tuple(context for state in states for context in state or ())

    def decoder(self, states: Sequence[Contexts], evidence: Evidence | None = None) -> Decoder:
        contexts = self.join(states)

        def decode(tokens: Sequence[int], parents: Sequence[int] | None = None) -> Logits:
            nonlocal contexts
            if parents is not None:
                contexts = tuple(contexts[row] for row in parents)
            found = evidence and evidence.map(lambda each: each[: len(tokens)])
            batch = torch.tensor(tokens, device=self.device)[:, None]
            features, contexts = self(batch, contexts, batch < 0, evidence=found)
            return self.logits(features[:, 0]).cpu().numpy()

        return decode

    def state_tensors(self, state: Contexts | None) -> dict[str, Tensor]:
        """Only the tokens. The keys and values are large, and their layout is not ours."""
        return {} if state is None else {"tokens": state[0].tokens}

    def restore_state(self, tensors: Mapping[str, Tensor]) -> Contexts:
        return (Context(tensors["tokens"].cpu()),)


def _confidence(logits: Tensor) -> Tensor:
    """[rows, CONFIDENCE]: the entropy and the largest log-probability, each moved to about 0."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    entropy = -log_probs.exp().mul_(log_probs).sum(-1)
    return torch.stack([entropy / 2 - 1, log_probs.amax(-1) + math.log(2)], -1)


def _rows(
    tokens: Tensor, state: Contexts | None, resets: Tensor
) -> Iterator[tuple[Context | None, list[tuple[bool, Tensor]]]]:
    """Each row's context, and its tokens cut at the resets, with whether each part follows one."""
    for row, (ids, opens) in enumerate(zip(tokens.cpu(), resets.cpu(), strict=True)):
        edges = sorted({0, *opens.nonzero()[:, 0].tolist(), len(ids)})
        parts = [(bool(opens[a]), ids[a:b]) for a, b in itertools.pairwise(edges)]
        yield None if state is None else state[row], parts
