"""How strange the model finds a new kind of line."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.token_rows import Losses
from fastweight._logs.fields import ANY, FIELD, word_in
from fastweight._logs.normal import Normal, Verdict
from fastweight._tokens.tokenizer import Tokenizer

_MOST_CHARS_READ = 1024
_LEAST_BITS = 1e-3
"""What is new is above a limit of 0, however well the model foresaw it."""


class Surprise(NamedTuple):
    bits: float
    bytes: int
    tokens: int
    word_bits: dict[str, float]
    """The bits per byte of each new word."""


class Piece(NamedTuple):
    text: str
    counts: bool


def as_read(line: str, verdict: Verdict, normal: Normal) -> Iterator[Piece]:
    """The line with usual values and names in place of its own, so that those cannot matter."""
    end = index = between = 0
    for found in FIELD.finditer(line):
        word = None if found[1] else word_in(found[2])
        if word == "":
            continue
        yield Piece(line[end : found.start()], counts=False)
        field = found[1] or found[2]
        if word is None:
            is_news = field.rstrip(".") in verdict.news
            text = field if is_news else normal.usual_value(verdict.words, index, between)
            between += 1
        else:
            index, between = index + 1, 0
            is_name = verdict.words[index] == ANY
            is_news = not is_name and word in verdict.news
            text = normal.usual_name if is_name else word.replace(ANY, "0")
        yield Piece(text, is_news)
        if (end := found.start() + len(field)) > _MOST_CHARS_READ:
            return
    yield Piece(line[end:][:_MOST_CHARS_READ], counts=not verdict.words[1])


def surprises(
    lines: Sequence[Sequence[Piece]], tokenizer: Tokenizer, scorer: Scorer
) -> Iterator[Surprise]:
    """Each line is read alone. In one document, an incident would surprise only once."""
    # The break before a line opens it, since that is how the line's first tokens were learned.
    texts = ["\n" + "".join(piece.text for piece in pieces) for pieces in lines]
    encoded = tokenizer.encode_segments(texts)
    row = [id for ids in encoded for id in (~ids[0], *ids[1:])]
    losses, start = scorer.fork().read(np.array(row, np.int64)).losses, 0
    for pieces, ids in zip(lines, encoded, strict=True):
        yield _add_up(pieces, ids, losses[start : start + len(ids)], tokenizer)
        start += len(ids)


def _add_up(
    pieces: Sequence[Piece], ids: list[int], losses: Losses, tokenizer: Tokenizer
) -> Surprise:
    sizes = tokenizer.byte_lengths[ids]
    token_bits = np.append(0, losses[1:]) / math.log(2)
    byte_bits = np.repeat(token_bits / np.maximum(sizes, 1), sizes)
    byte_bits = byte_bits[tokenizer.token_bytes(ids[0]).find(b"\n") + 1 :]
    bits, size, start, word_bits = 0.0, 0, 0, {}
    for text, counts in pieces:
        stop = start + len(text.encode())
        if counts and text:
            word_bits[text] = float(byte_bits[start:stop].sum()) / (stop - start)
            bits, size = bits + byte_bits[start:stop].sum(), size + stop - start
        start = stop
    # A byte that has no token is one that the model cannot predict.
    written = unicodedata.normalize("NFKC", "".join(piece.text for piece in pieces)).encode()
    lost = max(0, min(start, len(written)) - len(byte_bits))
    return Surprise(max(float(bits) + 8 * lost, _LEAST_BITS), max(size, 1), len(ids), word_bits)
