"""Recall's lookup by the kernel of csrc/recall_lookup. It takes arrays, so is no operator."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check
from fastweight._recall.compiled import number_of
from fastweight._recall.indexing.cpu import index_row, spelling_row
from fastweight._recall.lookup.portable import Evidence, Query, evidence_layout
from fastweight._recall.ngram_index import KeyFormat
from fastweight._recall.spec import RecallSpec

_NO_INDEX = (0,) * 7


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
    spec, format = query.spec, KeyFormat(query.spec.key_bytes, 0)
    kind = len(spec.contexts), format, (ids := format.id_dtype(len(query.spelling)))
    corpus = _NO_INDEX if query.corpus is None else index_row(query.corpus, *kind)
    echo = [_NO_INDEX] if query.echoes else []
    table = np.array([[corpus, *echo, *(index_row(x, *kind) for x in query.document)]] * rows)
    for row, index in query.echoes.items():
        table[row, 1] = index_row(index, *kind)
    sizes = (rows, width, length, *spelling_row(query.spelling, spec), ids.itemsize, len(table[0]))
    tensors = (torch.from_numpy(table), tokens, bounds, *evidence)
    return kernels.bind("recall_look_up", number_of(query.spec), *sizes, *tensors, keep=query)


def check_evidence(spec: RecallSpec, positions: Sequence[int], *evidence: torch.Tensor) -> None:
    """An operator may take only the first of its tensors."""
    layout = evidence_layout(spec)
    for name, tensor, (shape, dtype) in zip(Evidence._fields, evidence, layout, strict=False):
        check(name, tensor, (*positions, *shape), dtype)
