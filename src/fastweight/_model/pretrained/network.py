"""A frozen base, whose predictions pass through recall's gate. Only the gate is trained."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from fastweight._model.network import Decoder, Drafter, Logits, Network, Role
from fastweight._model.pretrained.base_files import CONFIDENCE, BaseFiles, PretrainedShape
from fastweight._model.pretrained.base_forms import load_base
from fastweight._model.pretrained.frozen_base import Context, FrozenBase, Part
from fastweight._model.pretrained.quantised_base import QuantisedBase
from fastweight._model.ttt_network import RecalledFeatures
from fastweight._ops.head import logit_rows
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.gate.frozen_head import FrozenGate
from fastweight._recall.gate.portable import flattened, named_weights, new_gate_weights
from fastweight._recall.lookup import Evidence, no_evidence
from fastweight._recall.spelling import Spelling

Contexts = tuple[Context, ...]
"""The network's state, with one for each row."""

_CHEAP_PASS = 8
_SHARES_OF_THE_CONTEXT = (5 / 8, 1 / 4)
"""The most and the least that a suggestion reads of the lines above."""
_HASHED_TOKENS, _HASH_MODULUS = 8, 2**31 - 1
_HASH_FACTORS = np.array([pow(48271, 1 + n, _HASH_MODULUS) for n in range(_HASHED_TOKENS)])


class PretrainedNetwork(Network):
    shape: PretrainedShape
    spelling: Tensor
    is_well_read = True

    def __init__(self, shape: PretrainedShape, files: BaseFiles) -> None:
        super().__init__()
        self.shape, self._files, spec = shape, files, shape.recall_spec
        self.context = nn.Parameter(torch.zeros(spec.gate_units + 1, shape.d_model + CONFIDENCE))
        weights = new_gate_weights(spec, shape.vocab_size)
        # The first of the gate's weights are a matrix, which is kept apart for Muon.
        parts = named_weights(weights, spec)
        self.gate_inputs = nn.Parameter(torch.cat([parts.by_feature, parts.by_summary]))
        self.gate = nn.Parameter(weights[self.gate_inputs.numel() :].clone())
        self.register_buffer(
            "spelling", torch.zeros(shape.vocab_size, spec.spelling_columns).long()
        )

    def get_ready(self, may_quantise: bool) -> None:
        self._base = load_base(self._files, self.shape, may_quantise)

    @functools.cached_property
    def _base(self) -> FrozenBase:
        return load_base(self._files, self.shape, may_quantise=False)

    @property
    def keeps_up_with_typing(self) -> bool:
        return isinstance(self._base, QuantisedBase)

    def keep_threads(self, count: int) -> None:
        if isinstance(self._base, QuantisedBase):
            self._base.model.threads = count

    def first_read(self, ids: npt.NDArray[np.int64]) -> int:
        """It starts at a place that the text itself picks: the one whose last tokens hash lowest.

        That stays the same while lines are added, and while an editor's window slides over them.
        """
        most, least = (round(share * self.shape.context) for share in _SHARES_OF_THE_CONTEXT)
        if len(ids) <= most:
            return 0
        first = max(_HASHED_TOKENS, len(ids) - most)
        windows = sliding_window_view(
            ids[first - _HASHED_TOKENS : len(ids) - least], _HASHED_TOKENS
        )
        return first + int((windows @ _HASH_FACTORS % _HASH_MODULUS).argmin())

    def unread(self, state: Contexts | None) -> int:
        if state is None:
            return 0
        tokens = state[0].tokens
        return self._base.unread(Context(tokens[:1]), tokens[1:]) or 0

    def catch_up(self, state: Contexts, count: int) -> None:
        tokens = state[0].tokens
        stop = len(tokens) - self.unread(state) + count
        self._base.read_all([], [(Context(tokens[:1]), tokens[1:stop])])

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
        return self._read(tokens, state, resets)

    def _read(
        self, tokens: Tensor, state: Contexts | None, resets: Tensor, drafts: Sequence[Part] = ()
    ) -> tuple[Tensor, Contexts]:
        self._base.move_to(self.device)
        parts, lasts = list[Part](), []
        for context, documents in _rows(tokens, state, resets):
            parts += [(None if opens else context, part) for opens, part in documents]
            lasts.append(len(parts) - 1)
        outputs, after = zip(*self._base.read_all(parts, drafts), strict=True)
        contexts = (Context(after[at].tokens) if self.training else after[at] for at in lasts)
        return torch.cat(outputs).unflatten(0, tokens.shape), tuple(contexts)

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

    def decoder(
        self,
        states: Sequence[Contexts],
        evidence: Evidence | None = None,
        drafters: Sequence[Drafter] = (),
    ) -> Decoder:
        return _Decoder(self, self.join(states), evidence, drafters)

    def state_tensors(self, state: Contexts | None) -> dict[str, Tensor]:
        """Only the tokens. The keys and values are large, and their layout is not ours."""
        return {} if state is None else {"tokens": state[0].tokens}

    def restore_state(self, tensors: Mapping[str, Tensor]) -> Contexts:
        return (Context(tensors["tokens"].cpu()),)


class _Decoder:
    """A few more tokens cost a pass little, so it takes along what recall expects next."""

    def __init__(
        self,
        network: PretrainedNetwork,
        contexts: Contexts,
        evidence: Evidence | None,
        drafters: Sequence[Drafter],
    ) -> None:
        self._network, self._evidence, self._drafters = network, evidence, drafters
        self._contexts = contexts
        self._written: list[list[int]] = [[] for _ in contexts]

    @torch.no_grad()
    def __call__(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Logits:
        network, rows = self._network, range(len(tokens)) if parents is None else parents
        contexts = tuple(self._contexts[row] for row in rows)
        self._written = [[*self._written[row], x] for row, x in zip(rows, tokens, strict=True)]
        network._base.make_room(self, contexts if parents is None else contexts[:1])
        batch = torch.tensor(tokens, device=network.device)[:, None]
        drafts = self._drafts(contexts, batch)
        hidden, self._contexts = network._read(batch, contexts, batch < 0, drafts)
        evidence = self._evidence or no_evidence(network.shape.recall_spec, len(tokens), 1)
        found = evidence.map(lambda each: each[: len(tokens)]).to(network.device)
        return network.logits(RecalledFeatures(hidden, found)[:, 0]).cpu().numpy()

    def _drafts(self, contexts: Contexts, batch: Tensor) -> list[Part]:
        drafts, room = list[Part](), _CHEAP_PASS - len(batch)
        for drafter, context, token, written in zip(
            self._drafters, contexts, batch, self._written, strict=False
        ):
            if room > 0 and self._network._base.unread(context, token):
                draft = drafter(written, room)
                drafts.append((context, torch.tensor([written[-1], *draft])))
                room -= len(draft)
        return drafts


def _confidence(logits: Tensor) -> Tensor:
    """[rows, CONFIDENCE]: the entropy and the largest log-probability, each moved to about 0."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    largest = probabilities.amax(-1).log()
    entropy = logits.amax(-1) - largest - probabilities.mul_(logits).sum(-1)
    return torch.stack([entropy / 2 - 1, largest + math.log(2)], -1)


def _rows(
    tokens: Tensor, state: Contexts | None, resets: Tensor
) -> Iterator[tuple[Context | None, list[tuple[bool, Tensor]]]]:
    """Each row's context, and its tokens cut at the resets, with whether each part follows one."""
    for row, (ids, opens) in enumerate(zip(tokens.cpu(), resets.cpu(), strict=True)):
        edges = sorted({0, *opens.nonzero()[:, 0].tolist(), len(ids)})
        parts = [(bool(opens[a]), ids[a:b]) for a, b in itertools.pairwise(edges)]
        yield None if state is None else state[row], parts
