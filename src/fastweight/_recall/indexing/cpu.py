"""Making and changing an index, by the kernels of csrc/recall_lookup. `prepare` has no torch."""

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt

from fastweight._errors import InputError
from fastweight._ops.kernel_library import library
from fastweight._recall.compiled import number_of
from fastweight._recall.indexing.portable import spliced_tokens
from fastweight._recall.ngram_index import Integers, KeyFormat, NgramIndex
from fastweight._recall.spec import RecallSpec
from fastweight._recall.spelling import Marked, Spelling


def context_hashes(tokens: Marked, count: int, spec: RecallSpec, spelling: Spelling) -> Integers:
    hashes, tokens = np.empty((len(spec.contexts), count), np.int64), np.ascontiguousarray(tokens)
    text = address(tokens, np.int32, max(len(tokens), count)), len(tokens), count
    arguments = number_of(spec), *spelling_row(spelling, spec), *text, hashes.ctypes.data
    loaded = library()
    assert loaded is not None
    loaded.recall_hashes(*map(ctypes.c_int64, arguments))
    return hashes


def splice(index: NgramIndex, added: NgramIndex, removed: Integers) -> NgramIndex:
    from fastweight._ops import kernels  # Which imports torch.

    if (np.diff(removed.ravel(), prepend=0, append=index.size) < 0).any():
        raise InputError("The spans to remove must be apart, in order and within the index.")
    rows, size = len(index.keys), index.size + added.size - int(np.diff(removed).sum())
    format = KeyFormat.of(index.keys.itemsize, size)
    directory = np.zeros((rows, (1 << format.directory_bits) + 1), np.int32)
    tokens = spliced_tokens(index, added, removed)
    result = NgramIndex(np.empty((rows, size), format.dtype), directory, tokens, index.first)
    table = np.array([index_row(x, rows, format, tokens.dtype) for x in (index, added, result)])
    spans = address(removed, np.int64, len(removed), 2), len(removed)
    kernels.call("recall_splice", format.key_bytes, rows, table.ctypes.data, *spans)
    return result


def spelling_row(spelling: Spelling, spec: RecallSpec) -> tuple[int, int, int]:
    """As `Spelling` in recall_text.h."""
    columns = max(spelling.shape[1], spec.spelling_columns)
    return address(spelling, np.int64, len(spelling), columns), len(spelling), columns


def index_row(
    index: NgramIndex, contexts: int, format: KeyFormat, ids: np.dtype[Any]
) -> tuple[int, ...]:
    """As `NgramIndex` in ngram_index.h."""
    size, bits, lead = index.size, index.format.directory_bits, len(index.tokens) - index.size
    return (
        address(index.keys, format.dtype, contexts, size),
        address(index.directory, np.int32, contexts, (1 << bits) + 1),
        address(index.tokens, ids, size + max(lead, 0)) + lead * ids.itemsize,
        *(size, index.first, lead, bits),
    )


def address(array: npt.NDArray[Any], dtype: npt.DTypeLike, *shape: int) -> int:
    if array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
        raise InputError(f"An index has an array that is not contiguous {dtype} {shape}.")
    return array.ctypes.data
