"""Saying so when a text scores well only because the corpus holds nearly the same text."""

from collections.abc import Iterable, Iterator

from fastweight._inference.scoring.spans import Scored
from fastweight._progress import log

_FEWEST_TOKENS, _MOST_NOTICES = 200, 3


def noting_near_copies(scored: Iterable[Scored]) -> Iterator[Scored]:
    """Pass the spans on. A document counts if more than half of it matches the corpus at length."""
    tokens = quoted = copies = 0
    for part in scored:
        tokens, quoted = tokens + len(part.losses), quoted + part.quoted
        if part.span.ends_document:
            if tokens >= _FEWEST_TOKENS and 2 * quoted > tokens:
                copies += 1
                if copies <= _MOST_NOTICES:
                    log.info(
                        f"{quoted / tokens:.0%} of {part.span.name} matches the corpus at length, "
                        "which lowers its loss. --recall document leaves the corpus out."
                    )
            tokens = quoted = 0
        yield part
    if copies > _MOST_NOTICES:
        log.info("In all, %d documents mostly match the corpus.", copies)
