"""Scoring several rows of tokens side by side, which is how validation keeps a GPU busy."""

import numpy as np
import torch

from fastweight._inference.scoring.scorer import block_size
from fastweight._inference.scoring.token_rows import Ids, Losses, as_batch
from fastweight._model.network import Network
from fastweight._ops.transfers import upload
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.lookup import Evidence


@torch.no_grad()
def score_rows(
    network: Network, rows: Ids, longest_block: int, corpus: CorpusIndex | None
) -> Losses:
    """What `Scorer.read` gives for each of the rows [B, T], after the first token: [B, T - 1].

    The number of passes depends on T and `longest_block` alone, and only the end waits for them.
    """
    device, ngrams = network.device, None if corpus is None else corpus.ngrams
    empty = (network.empty_document() for _ in rows)
    documents = [each for each in empty if each is not None]
    state, start, losses = None, 0, []
    while left := rows.shape[1] - 1 - start:
        size = block_size(left, longest_block)
        block, found = rows[:, start : start + size + 1], []
        for index, document in enumerate(documents):
            own, documents[index] = document.read(block[index].astype(np.int32), size, ngrams)
            found.append(own)
        joined = [upload(torch.cat(each), device) for each in zip(*found, strict=True)]
        inputs, resets, targets = as_batch(block, device)
        features, state = network(
            inputs, state, resets, evidence=Evidence(*joined) if joined else None
        )
        losses.append(network.token_losses(features, targets))
        start += size
    return torch.cat(losses, 1).float().cpu().numpy()
