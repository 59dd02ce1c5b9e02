"""Making and changing an index. portable.py explains each function."""

import numpy as np

from fastweight._ops.kernel_library import distrust, library
from fastweight._recall.compiled import is_compiled
from fastweight._recall.indexing import cpu, portable
from fastweight._recall.indexing.portable import NO_SPANS
from fastweight._recall.ngram_index import Integers, NgramIndex
from fastweight._recall.spec import RecallSpec
from fastweight._recall.spelling import Marked, Spelling


def context_hashes(tokens: Marked, count: int, spec: RecallSpec, spelling: Spelling) -> Integers:
    return (cpu if is_compiled(spec) else portable).context_hashes(tokens, count, spec, spelling)


def drop_faulty_hashing(tokens: Marked, spec: RecallSpec, spelling: Spelling) -> None:
    """A stored index is made before any run has checked the kernels, and would keep their fault."""
    expected = portable.context_hashes(tokens, len(tokens), spec, spelling)
    while not np.array_equal(context_hashes(tokens, len(tokens), spec, spelling), expected):
        distrust("recall's hashes")


def build_index(
    tokens: Marked, spec: RecallSpec, spelling: Spelling, first: int = 0, skipped: int = 0
) -> NgramIndex:
    return portable.build_index(tokens, spec, spelling, first, skipped, context_hashes)


def splice(index: NgramIndex, added: NgramIndex, removed: Integers = NO_SPANS) -> NgramIndex:
    return (cpu if library() else portable).splice(index, added, removed)
