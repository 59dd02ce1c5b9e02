"""Finding what followed the last few tokens before, in the document and in the corpus."""

from collections.abc import Callable

from fastweight._recall.compiled import is_compiled
from fastweight._recall.lookup import cpu, portable
from fastweight._recall.lookup.portable import Evidence, Query, no_evidence

__all__ = ["Evidence", "Query", "bind_look_up", "look_up", "no_evidence"]


def look_up(query: Query) -> Evidence:
    """The lookup runs on the CPU, wherever the network does."""
    return (cpu if is_compiled(query.spec) else portable).look_up(query)


def bind_look_up(query: Query, evidence: Evidence) -> Callable[[], None]:
    """A call that fills `evidence` for whatever the query's arrays hold by then."""
    if is_compiled(query.spec):
        return cpu.bind(query, evidence)

    def fill() -> None:
        for place, found in zip(evidence, portable.look_up(query), strict=True):
            place.numpy()[:] = found.numpy()

    return fill
