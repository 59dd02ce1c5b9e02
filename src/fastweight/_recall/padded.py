"""Recall for a padded batch that arrives in parts, as transformers gives it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweight._recall.contexts import Marked
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.lookup import Evidence, look_up, no_evidence
from fastweight._recall.ngram_index import NgramIndex


class RowMemory(NamedTuple):
    document: DocumentMemory
    unwritten: Marked = np.empty(0, np.int32)
    """The prompt's last token, and all that were generated after it."""


def recall_batch(
    marked: Tensor,
    real: Tensor,
    prompt_columns: int,
    rows: Sequence[RowMemory],
    corpus: NgramIndex | None,
) -> tuple[Evidence, list[RowMemory]]:
    """The evidence for the tokens [B, T] that are `real`. Only a prompt's tokens are written."""
    evidence, after = no_evidence(rows[0].document.spec, *marked.shape), []
    marked, real = marked.to("cpu", torch.int32), real.cpu()
    for row, (document, unwritten) in enumerate(rows):
        columns = real[row].nonzero()[:, 0]
        for part in (columns[columns < prompt_columns], columns[columns >= prompt_columns]):
            if not len(part):
                continue
            tokens = np.concatenate([unwritten, marked[row, part].numpy()])
            if part[0] < prompt_columns:
                found, document = document.read(tokens, len(tokens), corpus)
                unwritten = tokens[-1:]
            else:
                found, unwritten = look_up(document.ahead(tokens, len(part), corpus)), tokens
            for place, each in zip(evidence, found, strict=True):
                place[row, part] = each[0, -len(part) :]
        after.append(RowMemory(document, unwritten))
    return evidence, after
