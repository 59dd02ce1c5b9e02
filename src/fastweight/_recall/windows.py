"""Recall's lookup for training windows, arranged so that they meet what held-out text will.

A token sees the part of its document before it, and the corpus apart from its own source. What it
finds depends only on the window's epoch and index, so any process gets the same.
"""

from collections.abc import Sequence

import numpy as np

from fastweight._order.windows import Windows, derive_seed
from fastweight._recall.contexts import Marked, Spelling
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.lookup import Evidence, Query, look_up
from fastweight._recall.ngram_index import MOST_POSITIONS, NgramIndex, build_index
from fastweight._recall.spec import RecallSpec

REACH = 1 << 15
"""In one long text, this many tokens before a window are its document. As many after it are hidden,
and the rest is its corpus."""
REACHES_IN_A_CORPUS = 8
"""A small corpus gets a shorter reach, or all of it would be hidden from every window."""
WITHOUT_CORPUS_ONE_IN = 4
"""So that the same weights work when the model is shared without its corpus."""
SHORT_REACH_ONE_IN, SHORT_REACHES = 4, [1 << bits for bits in range(5, 14)]
"""So that a corpus of long documents also teaches what to do with a short one."""
ECHO_ONE_IN = 32
"""So that a corpus which seldom repeats itself also teaches that a passage can come again."""


class WindowRecall:
    def __init__(
        self,
        windows: Windows,
        index: CorpusIndex,
        spec: RecallSpec,
        spelling: Spelling,
        *,
        start_token: int,
        seed: int,
        sees_corpus: bool,
        echo_tokens: int,
    ) -> None:
        self._windows, self._index, self._spec, self._spelling = windows, index, spec, spelling
        self._start_token, self._seed, self._sees_corpus = start_token, seed, sees_corpus
        self._echo_tokens = min(echo_tokens, windows.size - 1)
        self._reach = min(REACH, int(index.ngrams.stop / REACHES_IN_A_CORPUS))
        self._piece_starts = np.ascontiguousarray(index.pieces["in_stream"])

    def evidence(self, samples: Sequence[tuple[int, int]]) -> Evidence:
        query = self.query(samples)
        evidence = look_up(query)
        for row, sample in enumerate(samples):
            number, for_echo = divmod(derive_seed("echo", self._seed, *sample), ECHO_ONE_IN)
            if self._echo_tokens and not for_echo:
                first = number % (self._windows.size - self._echo_tokens)
                echoed = look_up(_with_echo(query, row, first, self._echo_tokens))
                for place, found in zip(evidence, echoed, strict=True):
                    place[row] = found[0]
        return evidence

    def query(self, samples: Sequence[tuple[int, int]]) -> Query:
        windows, corpus, history = self._windows, self._index.ngrams, self._spec.history
        starts, reach, sees_corpus = np.array([self._draw(*each) for each in samples]).T[..., None]
        tokens, steps = self._read(starts[:, 0]), np.arange(windows.size)
        in_stream = (starts + steps) % len(windows.stream)
        pieces = self._index.pieces[self._piece_starts.searchsorted(in_stream, side="right") - 1]
        in_piece = in_stream - pieces["in_stream"]
        positions, seen = pieces["position"] + in_piece, np.minimum(in_piece, reach + steps)
        around = (positions - steps)[..., None] + (-self._reach, self._reach + windows.size)
        hidden = around.clip(pieces["source_span"][..., :1], pieces["source_span"][..., 1:])
        hidden = np.where(sees_corpus[..., None], hidden, (0, corpus.stop))

        document = [corpus]
        if (is_left_out := pieces["position"] < 0).any():
            # The corpus index has no room for these, so their rows of context are indexed here.
            has_some = is_left_out.any(1)
            document += self._index_rows(tokens[has_some], corpus.stop)
            row_starts = corpus.stop + (has_some.cumsum()[:, None] - 1) * tokens.shape[1]
            positions = np.where(is_left_out, row_starts + history + steps, positions)
            seen = np.where(is_left_out, np.minimum(seen, history + steps), seen)
        bounds = np.dstack([positions, positions - seen, positions, hidden])
        return Query(tokens, bounds, document, corpus, self._spec, self._spelling)

    def _draw(self, epoch: int, index: int) -> tuple[int, int, bool]:
        """A window's start, how far back it sees, and whether it sees the corpus."""
        number = derive_seed("recall", self._seed, epoch, index)
        number, for_corpus = divmod(number, WITHOUT_CORPUS_ONE_IN)
        number, for_reach = divmod(number, SHORT_REACH_ONE_IN)
        reach = REACH if for_reach else SHORT_REACHES[number % len(SHORT_REACHES)]
        sees_corpus = self._sees_corpus and for_corpus > 0
        reach = min(reach, self._reach) if sees_corpus else reach
        return self._windows.start(epoch, index), reach, sees_corpus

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
        joined, contexts = np.append(tokens, tokens[0, 0]), self._spec.contexts
        stops = [*range(MOST_POSITIONS, tokens.size, MOST_POSITIONS), tokens.size]
        return [
            build_index(joined[: stop + 1], stop - start, contexts, self._spelling, first + start)
            for start, stop in zip([0, *stops], stops, strict=False)
        ]


def _with_echo(query: Query, row: int, first: int, count: int) -> Query:
    """For one window alone, as if its document had also begun with this passage of the window."""
    tokens, bounds = query.tokens[row, None], query.bounds[row, None]
    passage, start = tokens[0, query.spec.history + first :][: count + 1], int(bounds[0, first, 1])
    echo = build_index(passage, count, query.spec.contexts, query.spelling, start)
    return query._replace(tokens=tokens, bounds=bounds, document=[echo, *query.document])
