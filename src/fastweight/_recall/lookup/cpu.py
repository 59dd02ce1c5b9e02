"""Recall's lookup by the kernel of csrc/recall_lookup. It takes arrays, so is no operator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check
from fastweight._recall.compiled import number_of
from fastweight._recall.lookup.portable import Evidence, Query, evidence_layout
from fastweight._recall.ngram_index import NgramIndex
from fastweight._recall.spec import RecallSpec


def look_up(query: Query) -> Evidence:
    position, _, stop = np.moveaxis(query.bounds[..., :3], -1, 0)
    if (stop > position).any():
        raise InputError("A token may not see the positions after its own.")
    positions, layout = query.bounds.shape[:2], evidence_layout(query.spec)
    evidence = Evidence(*(torch.empty(*positions, *x, dtype=y, device="cpu") for x, y in layout))
    bind(query, evidence)()
    return evidence


def bind(query: Query, evidence: Evidence) -> Callable[[], None]:
    """A call that fills `evidence` for whatever the query's arrays hold by then."""
    tokens, bounds = torch.from_numpy(query.tokens), torch.from_numpy(query.bounds)
    (rows, length, _), width = bounds.shape, tokens.shape[-1]
    check("tokens", tokens, (rows, max(width, length)), torch.int32)
    check("bounds", bounds, (rows, length, 5), torch.int64)
    check_evidence(query.spec, (rows, length), *evidence)
    contexts, vocab = len(query.spec.contexts), len(query.spelling)
    table = torch.from_numpy(np.array([_row(x, contexts) for x in (query.corpus, *query.document)]))
    sizes = (rows, width, length, vocab, _address(query.spelling, np.int64, vocab, 2), len(table))
    tensors = (table, tokens, bounds, *evidence)
    return kernels.bind("recall_look_up", number_of(query.spec), *sizes, *tensors, keep=query)


def check_evidence(spec: RecallSpec, positions: Sequence[int], *evidence: torch.Tensor) -> None:
    """An operator may take only the first of its tensors."""
    layout = evidence_layout(spec)
    for name, tensor, (shape, dtype) in zip(Evidence._fields, evidence, layout, strict=False):
        check(name, tensor, (*positions, *shape), dtype)


def _row(index: NgramIndex | None, contexts: int) -> tuple[int, ...]:
    """As `NgramIndex` in ngram_index.h."""
    if index is None:
        return (0,) * 6
    keys, successors, first, directory = index
    size = len(successors)
    row = _address(keys, np.int64, contexts, size), _address(successors, np.int32, size)
    if directory is None:
        return *row, size, first, 0, 0
    bits = directory.shape[-1].bit_length() - 1
    return *row, size, first, _address(directory, np.int32, contexts, 2**bits + 1), bits


def _address(array: npt.NDArray[Any], dtype: type, *shape: int) -> int:
    if array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
        raise InputError(f"An index has an array that is not contiguous {dtype.__name__} {shape}.")
    return array.ctypes.data
