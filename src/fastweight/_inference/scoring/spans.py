"""From documents to their tokens' losses, as a stream of short spans."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tokenizers

from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.token_rows import Ids, Losses, ResetMarker
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._text.credentials import blank_stream
from fastweight._text.documents import Document
from fastweight._tokens.spool import content_key
from fastweight._tokens.token_cache import TokenStream
from fastweight._tokens.tokenizer import Tokenizer

BATCH_CHARS = 1 << 16


@dataclasses.dataclass(frozen=True)
class Span:
    """Consecutive tokens of one document."""

    name: str
    ids: Ids
    ends_document: bool = False
    before_break: bool = False
    """Whether a line break is known to follow, though its token is not known yet."""
    own_copy: tuple[int, int] = (0, 0)
    """The span of the corpus that holds this same document, and that it may not recall."""
    text: str = ""
    """As it was written, if the tokenizer may have changed it."""


class Scored(NamedTuple):
    span: Span
    losses: Losses
    """In nats. They are one short where the span's first token is not scored."""
    break_losses: Losses
    next_break_loss: float | None
    """Given if a line break follows, and its token may be a long time coming."""
    quoted: int = 0
    """How many of the tokens go on from a long match in the corpus."""


def reading_special_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """A tokenizer to which the spelling of a special token is that token."""
    spec = json.loads(tokenizer.to_json())
    for token in spec["added_tokens"]:
        token["special"] = False
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)))


def find_own_copy(document: Document, corpus: CorpusIndex | None) -> tuple[int, int]:
    if corpus is None or document.is_pipe:
        return 0, 0
    if (found := corpus.span_of(content_key(document.pieces()))) != (0, 0):
        return found
    # It may have been trained on without its secrets.
    return corpus.span_of(content_key(blank_stream(document.pieces())))


def encode_documents(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    live: bool = False,
    corpus: CorpusIndex | None = None,
) -> Iterator[list[Span]]:
    """Yield spans in batches that are worth a pass of the network or, if `live`, at once."""
    spans: list[Span] = []
    texts: list[str] = []
    size = 0

    def encoded() -> list[Span]:
        pairs = zip(spans, tokenizer.encode_segments(texts), strict=True)
        return [dataclasses.replace(span, ids=np.array(ids, np.int64)) for span, ids in pairs]

    for document in documents:
        own_copy = find_own_copy(document, corpus)
        for span, text in _segments(document, tokenizer):
            written = text if tokenizer.round_trips else ""
            spans.append(dataclasses.replace(span, own_copy=own_copy, text=written))
            texts.append(text)
            size += len(text)
            if live or size >= BATCH_CHARS:
                yield encoded()
                spans, texts, size = [], [], 0
    if spans:
        yield encoded()


def _segments(document: Document, tokenizer: Tokenizer) -> Iterator[tuple[Span, str]]:
    """The text of each span, whose ids are still to be filled in."""
    no_ids = np.empty(0, np.int64)
    received, used = "", 0

    def pieces() -> Iterator[str]:
        nonlocal received, used
        for piece in document.pieces():
            received, used = received[used:] + piece, 0
            yield piece

    for text in tokenizer.segments(pieces()):
        used += len(text)
        yield Span(document.name, no_ids, before_break=received.startswith("\n", used)), text
    yield Span(document.name, no_ids, ends_document=True), ""


def cached_spans(stream: TokenStream, start_token: int | None, limit: int) -> list[Span]:
    """The documents in the first `limit` tokens of a token cache's stream."""
    ids = stream.read(0, limit)
    parts = np.split(ids, np.flatnonzero(ids == start_token))
    return [Span("validation", part[part != start_token], True) for part in parts if len(part) > 1]


def score_spans(batches: Iterable[list[Span]], scorer: Scorer) -> Iterator[Scored]:
    marker = ResetMarker(scorer.network.conventions)
    for spans in batches:
        rows = []
        for span in spans:
            rows.append(marker.mark(span.ids))
            if span.ends_document:
                marker = ResetMarker(scorer.network.conventions)
        hidden = np.repeat([span.own_copy for span in spans], [len(row) for row in rows], axis=0)
        costs, start = scorer.read(np.concatenate(rows), hidden), 0
        for span, row in zip(spans, rows, strict=True):
            places = start + np.flatnonzero(row >= 0)
            start += len(row)
            is_waiting = span is spans[-1] and span.before_break and scorer.breaks is not None
            coming = scorer.next_break_loss() if is_waiting else None
            quoted = int(costs.is_quoted[places].sum())
            yield Scored(span, costs.losses[places], costs.break_losses[places], coming, quoted)
