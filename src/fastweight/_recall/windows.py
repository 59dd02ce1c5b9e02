"""Recall's lookup for training windows, arranged so that they meet what held-out text will.

A token sees the part of its document before it, and the corpus apart from its own family of twins.
What it finds depends only on the window's epoch and index, so any process gets the same.
"""

from collections.abc import Sequence

import numpy as np

from fastweight._order.windows import Windows, derive_seed
from fastweight._recall.indexing import build_index
from fastweight._recall.lookup import Evidence, Query, look_up
from fastweight._recall.ngram_index import NgramIndex
from fastweight._recall.spec import RecallSpec
from fastweight._recall.spelling import Marked, Spelling
from fastweight._recall.stored_index import StoredIndex

REACH = 1 << 15
"""In one long text, this many tokens before a window are its document. As many after it are hidden,
and the rest is its corpus."""
REACHES_IN_A_CORPUS = 8
"""A small corpus gets a shorter reach, or all of it would be hidden from every window."""
WITHOUT_CORPUS_ONE_IN = 4
"""So that the same weights work when the model is shared without its corpus."""
SHORT_REACH_ONE_IN, SHORT_REACHES = 4, [1 << bits for bits in range(5, 14)]
"""So that a corpus of long documents also teaches what to do with a short one."""
WITH_TWINS_ONE_IN = 32
"""So that the model knows what to do with a near copy, but does not come to count on one."""


class WindowRecall:
    def __init__(
        self,
        windows: Windows,
        index: StoredIndex,
        spec: RecallSpec,
        spelling: Spelling,
        *,
        start_token: int,
        seed: int,
        sees_corpus: bool,
        echo_tokens: int,
        echo_one_in: int,
    ) -> None:
        self._windows, self._index, self._spec, self._spelling = windows, index, spec, spelling
        self._start_token, self._seed, self._sees_corpus = start_token, seed, sees_corpus
        self._echo_tokens, self._echo_one_in = min(echo_tokens, windows.size - 1), echo_one_in
        self._reach = min(REACH, int(index.ngrams.stop / REACHES_IN_A_CORPUS))
        self._piece_starts = np.ascontiguousarray(index.pieces["in_stream"])

    def evidence(self, samples: Sequence[tuple[int, int]]) -> Evidence:
        query, echoes = self.query(samples), {}
        for row, sample in enumerate(samples):
            number, for_echo = divmod(derive_seed("echo", self._seed, *sample), self._echo_one_in)
            if self._echo_tokens and not for_echo:
                echoes[row] = self._echo(query, row, number)
        return look_up(query._replace(echoes=echoes))

    def _echo(self, query: Query, row: int, drawn: int) -> NgramIndex:
        """As if the window's document had also begun with a passage of the window."""
        first = drawn % (self._windows.size - self._echo_tokens)
        passage = query.tokens[row, self._spec.history + first :][: self._echo_tokens + 1]
        return build_index(passage, self._spec, self._spelling, int(query.bounds[row, first, 1]))

    def query(self, samples: Sequence[tuple[int, int]]) -> Query:
        windows, corpus, history = self._windows, self._index.ngrams, self._spec.history
        drawn = np.array([self._draw(*each) for each in samples])
        starts, reach, sees_corpus, sees_twins = drawn.T[..., None]
        tokens, steps = self._read(starts[:, 0]), np.arange(windows.size)
        in_stream = (starts + steps) % len(windows.stream)
        numbers = self._piece_starts.searchsorted(in_stream, side="right") - 1
        piece_position = self._index.pieces["position"][numbers]
        in_piece = in_stream - self._piece_starts[numbers]
        positions, seen = piece_position + in_piece, np.minimum(in_piece, reach + steps)
        source = [each[numbers] for each in self._index.pieces["source_span"].T]
        hidden = []  # Its start and its stop. NumPy is slow along an axis of two.
        for side, offset in enumerate((-self._reach, self._reach + windows.size)):
            around = np.minimum(np.maximum(positions - steps + offset, source[0]), source[1])
            # A family lies together, so one span reaches over the twins on either side.
            family = self._index.families[:, side][numbers]
            edge = np.where((family != source[side]) > sees_twins, family, around)
            hidden.append(np.where(sees_corpus, edge, side * corpus.stop))

        document = [corpus]
        if (is_left_out := piece_position < 0).any():
            # The corpus index has no room for these, so their rows of context are indexed here.
            has_some = is_left_out.any(1)
            document += self._index_rows(tokens[has_some], corpus.stop)
            row_starts = corpus.stop + (has_some.cumsum()[:, None] - 1) * tokens.shape[1]
            positions = np.where(is_left_out, row_starts + history + steps, positions)
            seen = np.where(is_left_out, np.minimum(seen, history + steps), seen)
        bounds = np.dstack([positions, positions - seen, positions, *hidden])
        return Query(tokens, bounds, document, corpus, self._spec, self._spelling)

    def _draw(self, epoch: int, index: int) -> tuple[int, int, bool, bool]:
        """A window's start, how far back it sees, and whether it sees the corpus and its twins."""
        number = derive_seed("recall", self._seed, epoch, index)
        number, for_corpus = divmod(number, WITHOUT_CORPUS_ONE_IN)
        number, for_reach = divmod(number, SHORT_REACH_ONE_IN)
        number, for_length = divmod(number, len(SHORT_REACHES))
        reach = REACH if for_reach else SHORT_REACHES[for_length]
        sees_corpus = self._sees_corpus and for_corpus > 0
        reach = min(reach, self._reach) if sees_corpus else reach
        return self._windows.start(epoch, index), reach, sees_corpus, not number % WITH_TWINS_ONE_IN

    def _read(self, starts: Sequence[int]) -> Marked:
        """[windows, history + size]: each window's inputs, after the tokens before it."""
        stream, size, history = self._windows.stream, self._windows.size, self._spec.history
        tokens = np.full((len(starts), history + size), self._start_token, np.int32)
        for row, start in zip(tokens, starts, strict=True):
            ids, first = stream.read(max(0, start - history), start + size), max(0, history - start)
            row[first : first + len(ids)] = ids
            if missing := len(row) - first - len(ids):  # The stream is a ring.
                row[-missing:] = np.resize(stream.read(0, missing), missing)
        opens = tokens == self._start_token
        opens[:, 0] = True  # No row may depend on its neighbour, which another rank may have.
        return np.invert(tokens, out=tokens, where=opens)

    def _index_rows(self, tokens: Marked, first: int) -> list[NgramIndex]:
        joined, most = np.append(tokens, tokens[0, 0]), self._spec.most_indexed
        return [
            build_index(
                joined[: start + most + 1], self._spec, self._spelling, first + start, start
            )
            for start in range(0, tokens.size, most)
        ]
