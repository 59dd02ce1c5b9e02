"""Cuts a stream of text into short segments that a tokenizer can encode one at a time.

`tokenizers` needs a few hundred bytes of memory for each character of a string that it is given.
"""

import re
from collections.abc import Callable, Iterable, Iterator

SEGMENT_CHARS = 8192

# Each pattern matches up to the last place where a cut cannot split a pre-token.
GPT2_BOUNDARY = re.compile(r'.*(?:\S(?=[ \n\r\t])|[^\W_](?=[,.;:"\u3001\u3002\uff0c]))', re.DOTALL)
# Later split patterns join a line end to the punctuation before it.
WORD_BOUNDARY = re.compile(r".*[^\W_](?=[ \n\r])", re.DOTALL)


def cut_at(boundary: re.Pattern[str], pieces: Iterable[str]) -> Iterator[str]:
    """Yield the text as soon as it is known to end at a boundary.

    A stretch with no boundary is cut every SEGMENT_CHARS from its start, so the cuts that can
    change the tokens depend on the text alone, not on the pieces that it came in.
    """

    def find_end(text: str, start: int, limit: int) -> int | None:
        found = boundary.match(text, start, limit + 1)
        return found.end() if found else None

    return _regroup(pieces, find_end)


def by_line(pieces: Iterable[str]) -> Iterator[str]:
    """Regroup text into lines, and long lines into parts of SEGMENT_CHARS."""
    return _regroup(pieces, lambda text, start, limit: text.find("\n", start, limit) + 1)


def _regroup(
    pieces: Iterable[str], find_end: Callable[[str, int, int], int | None]
) -> Iterator[str]:
    pending = ""
    for piece in pieces:
        pending += piece
        start = 0
        while True:
            limit = start + SEGMENT_CHARS
            stop = find_end(pending, start, limit)
            if not stop and limit >= len(pending):
                break
            yield pending[start : stop or limit]
            start = stop or limit
        pending = pending[start:]
    if pending:
        yield pending
