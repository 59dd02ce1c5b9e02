"""Loss by position in the document, which shows what a model gains from the text before."""

import math

import numpy as np

from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.spans import Span, cached_spans, score_spans
from fastweight._report.history import Values
from fastweight._storage.model_folder import StoredModel
from fastweight._tokens.token_cache import TokenCache

_WINDOWS_IN_A_PASSAGE, _WINDOWS_WITH_RECALL = 16, 128
_FEWEST_TOKENS, _MOST_TOKENS = 1 << 12, 1 << 17
_BUDGET = 10**11  # Tokens times parameters: a few seconds of a CPU.
_FEWEST_IN_A_BIN = 16


def loss_by_position(model: StoredModel, cache: TokenCache) -> tuple[Values, Values]:
    """The ends of ranges of positions that double in length, and the bits per byte in each."""
    network = model.network
    limit = min(max(_BUDGET // network.count_parameters(), _FEWEST_TOKENS), _MOST_TOKENS)
    windows = _WINDOWS_IN_A_PASSAGE if model.recall == "off" else _WINDOWS_WITH_RECALL
    length = network.conventions.block_limit or windows * model.window
    # Without cutting, one long document would give a single token for each position.
    passages = [
        Span(document.name, document.ids[first : first + length], ends_document=True)
        for document in cached_spans(cache.val, cache.tokenizer.start_token, limit)
        for first in range(0, len(document.ids), length)
    ]
    ends = np.minimum(2 ** np.arange(2, max(2, math.ceil(math.log2(length))) + 1), length)
    nats, sizes, counts = np.zeros((3, len(ends)))
    scorer = Scorer(network, corpus=model.corpus)
    for span, losses, *_ in score_spans([passages] if passages else [], scorer):
        places = np.arange(len(span.ids) - len(losses), len(span.ids))
        bins = np.searchsorted(ends, places, side="right")
        np.add.at(nats, bins, losses)
        np.add.at(sizes, bins, model.tokenizer.byte_lengths[span.ids[places]])
        np.add.at(counts, bins, 1)
    kept = counts >= _FEWEST_IN_A_BIN
    return ends[kept].astype(np.float64), nats[kept] / sizes[kept] / math.log(2)
