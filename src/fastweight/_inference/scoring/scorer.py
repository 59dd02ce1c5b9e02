"""Feeds a network one long row of tokens, in constant memory, and says what each token cost."""

import contextlib
import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fastweight._errors import FastweightError
from fastweight._inference.dynamic_evaluation import BLOCK, DynamicEvaluator
from fastweight._inference.scoring.token_rows import Ids, Losses, as_batch, unmark
from fastweight._model.network import Features, Network
from fastweight._model.state import State, map_state
from fastweight._ops.transfers import upload
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.cursors import BranchingCursor
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.lookup import Evidence, look_up
from fastweight._recall.ngram_index import NgramIndex


class NotFiniteError(FastweightError):
    """The network has diverged."""


class Costs(NamedTuple):
    """In nats, for each token. Those of openers mean nothing."""

    losses: Losses
    break_losses: Losses
    """What it would have cost to learn only that the token starts with a line break."""
    is_quoted: npt.NDArray[np.bool_]
    """Whether the corpus holds the dozen tokens before it."""


def fastest_pass(device: torch.device) -> int:
    """In tokens. A CPU is fastest while the activations stay in its cache."""
    return 1024 if device.type == "cpu" else 16384


def _block_size(left: int, longest: int) -> int:
    # Powers of two, because torch keeps megabytes for each new shape of matrix product.
    if left >= longest:
        return longest
    return left if left <= BLOCK else 1 << left.bit_length() - 1


def _widened(state: State) -> State:
    """Decoding and saved memories go on from a state in float32, whatever read the text."""
    halves = (torch.bfloat16, torch.float16)
    return map_state(lambda each: each.float() if each.dtype in halves else each, state)


class Scorer:
    """Only the rounding of the losses depends on how the row is divided among calls to `read`."""

    def __init__(
        self, network: Network, rate: float = 0.0, corpus: CorpusIndex | None = None
    ) -> None:
        """With a `rate`, it learns from what it has scored, on its own copy of the network.

        `corpus` is for recall.
        """
        self._device = network.device
        self._longest_block = fastest_pass(self._device)
        self.evaluator = DynamicEvaluator(network, rate) if rate else None
        self.network = self.evaluator.network if self.evaluator else network
        self.state: State = None
        self.corpus = corpus
        self.document = network.empty_document()
        """Recall's memory of the same tokens as are in `state`."""
        self.own_copy = (0, 0)
        """The span of the corpus that a prompt may not recall."""
        self._hidden = np.empty((0, 2), np.int64)
        self.pending: Ids = np.empty(0, np.int64)
        """Scored, but not yet in `state`: the last token, or an evaluator's unfinished block."""
        self.breaks: Tensor | None = None
        """The tokens that start with a line break. Without them, the break losses are 0."""

    def read(self, row: Ids, hidden: npt.ArrayLike = (0, 0)) -> Costs:
        """`hidden` is the span of the corpus that the row may not recall, or one for each token."""
        tokens = np.concatenate([self.pending, row])
        spans = np.concatenate(
            [self._hidden_from(self.pending), np.broadcast_to(hidden, (len(row), 2))]
        )
        costs, is_quoted = np.zeros((2, len(tokens)), np.float32), np.zeros(len(tokens), bool)
        start = absorbed = 0
        while start < len(tokens) - 1:
            size = self._block_size(len(tokens) - 1 - start)
            block, targets = tokens[start : start + size + 1], slice(start + 1, start + size + 1)
            evidence, document = self._recall(block, spans[start : start + size])
            if self.evaluator and size == BLOCK:
                scored, state = self.evaluator.score_then_learn(
                    block, self.state, evidence, self._measure
                )
            else:
                scored, state = self._score(block, evidence)
            costs[:, targets] = scored.cpu().numpy()
            if evidence is not None and document is not None:
                is_quoted[targets] = evidence.quotes_corpus(document.spec)[0].numpy()
            start += size
            if size == BLOCK or not self.evaluator:
                self.state, self.document, absorbed = state, document, start
        self.pending, self._hidden = tokens[absorbed:].copy(), spans[absorbed:].copy()
        if not np.isfinite(costs).all():
            raise self.overflow()
        new = slice(len(tokens) - len(row), None)
        return Costs(costs[0, new], costs[1, new], is_quoted[new])

    @torch.no_grad()
    def absorb(self, row: Ids) -> None:
        """Read a prompt, whose losses nobody needs."""
        if self.evaluator:
            self.read(row)
            return
        tokens = np.concatenate([self.pending, row])
        while len(tokens) > 1:
            size = self._block_size(len(tokens) - 1)
            block, tokens, evidence = tokens[: size + 1], tokens[size:], None
            if self.network.absorbs_evidence:
                evidence, self.document = self._recall(block, np.tile(self.own_copy, (size, 1)))
            elif self.document is not None:
                self.document = self.document.write(block.astype(np.int32))
            inputs, resets = unmark(block[None, :-1], self._device)
            with self._in_reading_precision():
                self.state = _widened(self.network.absorb(inputs, self.state, resets, evidence))
        self.pending = tokens.copy()

    def skim(self, row: Ids) -> None:
        """Let recall alone have these tokens, which takes a fraction of the time to read them."""
        if self.document is not None:
            tokens = np.concatenate([self.pending, row])
            self.document = self.document.write(tokens.astype(np.int32))
            self.pending = tokens[-1:]

    def read_with_log_probs(self, ids: Sequence[int]) -> Tensor:
        """Read on without learning, and give the log-probabilities in each id's place."""
        logits, self.state = self.predict(ids[:-1])
        tokens = np.concatenate([self.pending, np.array(ids, np.int64)])
        if self.document is not None:
            self.document = self.document.write(tokens.astype(np.int32))
        self.pending = tokens[-1:]
        if logits.isnan().any():
            raise self.overflow()
        return logits.float().log_softmax(-1)

    def _hidden_from(self, tokens: Ids) -> Ids:
        """For tokens that begin with the pending ones."""
        spans = np.tile(self.own_copy, (len(tokens), 1))
        spans[: len(self._hidden)] = self._hidden
        return spans

    def _recall(self, tokens: Ids, hidden: Ids) -> tuple[Evidence | None, DocumentMemory | None]:
        """The evidence for as many tokens as `hidden` has spans, and the memory after them."""
        if self.document is None:
            return None, None
        return self.document.read(tokens.astype(np.int32), len(hidden), self._ngrams, hidden)

    def _block_size(self, left: int) -> int:
        return min(left, BLOCK) if self.evaluator else _block_size(left, self._longest_block)

    @torch.no_grad()
    def _score(self, block: Ids, evidence: Evidence | None) -> tuple[Tensor, State]:
        inputs, resets, targets = as_batch(block[None], self._device)
        with self._in_reading_precision():
            features, state = self.network(inputs, self.state, resets, evidence=evidence)
            return self._measure(features[0], targets[0]), _widened(state)

    def _in_reading_precision(self) -> contextlib.AbstractContextManager[object]:
        """Learning from the text takes float32, since its steps are too small for less."""
        if self.evaluator or self.network.reading_dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self.network.reading_dtype)

    def _measure(self, features: Features, targets: Tensor) -> Tensor:
        if self.breaks is not None:
            return self.network.token_and_subset_losses(features, targets, self.breaks)
        losses = self.network.token_losses(features, targets)
        return torch.stack([losses, torch.zeros_like(losses)])

    def next_break_loss(self) -> float:
        logits = self.predict()[0][0]
        return float(logits.logsumexp(0) - logits[self.breaks].logsumexp(0))

    @torch.no_grad()
    def predict(self, ahead: Sequence[int] = ()) -> tuple[Tensor, State]:
        """The logits of the next token and of the one after each of `ahead`, and the last state.

        The scorer is left as it is.
        """
        row = np.concatenate([self.pending, np.array(ahead, np.int64)])
        tokens, resets = unmark(row[None], self._device)
        evidence, _ = self._recall(row, self._hidden_from(row))
        features, state = self.network(tokens, self.state, resets, evidence=evidence)
        return self.network.logits(features[0, -1 - len(ahead) :]), state

    @torch.no_grad()
    def log_probs_of_ends(
        self, rows: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> npt.NDArray[np.float64]:
        """In one pass, the log-probability of each row's tokens from its start, given those before.

        Recall counts those as recent tokens, but does not look among them for n-grams.
        """
        longest = max(map(len, rows))
        batch = np.array([[*self.pending, *row, *[0] * (longest - len(row))][:-1] for row in rows])
        evidence = None
        if self.document is not None:
            marked = batch.astype(np.int32)
            query = self.document.branches(marked, batch.shape[1], self._ngrams, self.own_copy)
            evidence = look_up(query)
        tokens, resets = unmark(batch, self._device)
        state = self.network.join([self.state] * len(rows))
        features, _ = self.network(tokens, state, resets, evidence=evidence)
        places = [(n, at) for n, row in enumerate(rows) for at in range(starts[n], len(row))]
        owners, columns = np.array(places, np.int64).reshape(-1, 2).T
        if not places:
            return np.zeros(len(rows))
        logits = self.network.logits(features[owners.tolist(), (columns - longest).tolist()])
        chosen = logits.float().log_softmax(-1)[range(len(places)), [rows[n][x] for n, x in places]]
        return np.bincount(owners, chosen.cpu().numpy(), len(rows)).astype(np.float64)

    def branch(self, rows: int) -> BranchingCursor | None:
        """Recall for some continuations of all that has been read, if the network has it."""
        if self.document is None:
            return None
        pending = self.pending.astype(np.int32)
        last = np.tile(pending[-1:], (rows, 1))
        return BranchingCursor(
            self.document.write(pending).branches(last, 1, self._ngrams, self.own_copy)
        )

    def draft(self, ahead: Sequence[int], most: int) -> list[int]:
        """What followed the tokens `ahead` before, as long as recall's best context is found."""
        if self.document is None:
            return []
        row = np.array([[*self.pending, *ahead]], np.int32)
        query = self.document.branches(row, 1, self._ngrams, self.own_copy)
        return BranchingCursor(query).likeliest(most)

    @property
    def _ngrams(self) -> NgramIndex | None:
        return None if self.corpus is None else self.corpus.ngrams

    @torch.inference_mode(False)
    def fork(self) -> Self:
        """A scorer that goes on from here and leaves this one as it is."""
        return copy.deepcopy(self) if self.evaluator else copy.copy(self)

    def overflow(self) -> NotFiniteError:
        cure = "Give a lower --adapt-rate." if self.evaluator else "Train it with a lower --lr."
        return NotFiniteError(f"The model's predictions are not finite numbers. {cure}")


@torch.no_grad()
def score_rows(
    network: Network, rows: Ids, longest_block: int, corpus: CorpusIndex | None
) -> Losses:
    """What `Scorer.read` gives for each of the rows [B, T], after the first token: [B, T - 1].

    Side by side they keep a GPU busy. The number of passes depends on T and `longest_block` alone,
    and only the end waits for them.
    """
    device, ngrams = network.device, None if corpus is None else corpus.ngrams
    empty = (network.empty_document() for _ in rows)
    documents = [each for each in empty if each is not None]
    state, start, losses = None, 0, []
    while left := rows.shape[1] - 1 - start:
        size = _block_size(left, longest_block)
        block, found = rows[:, start : start + size + 1], []
        for index, document in enumerate(documents):
            own, documents[index] = document.read(block[index].astype(np.int32), size, ngrams)
            found.append(own)
        joined = [upload(torch.cat(each), device) for each in zip(*found, strict=True)]
        inputs, resets, targets = as_batch(block, device)
        features, state = network(
            inputs, state, resets, evidence=Evidence(*joined) if joined else None
        )
        losses.append(network.token_losses(features, targets))
        start += size
    return torch.cat(losses, 1).float().cpu().numpy()
