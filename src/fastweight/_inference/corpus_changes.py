"""Adding documents to what a model recalls and removing others, with no training."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from fastweight._errors import InputError
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._storage.model_folder import StoredModel
from fastweight._text.credentials import blank
from fastweight._tokens.spool import content_key


def with_changes(
    model: StoredModel, added: Iterable[str] = (), removed: Iterable[str] = ()
) -> StoredModel:
    """The same network with another corpus. To replace a document, give its old text and its new.

    Secrets are left out, as in training. Nothing is written, so the model's run is as it was.
    A text that the corpus lacks, as it does those held out, needs no removing.
    """
    corpus, tokenizer, memory = model.corpus, model.tokenizer, model.network.empty_document()
    if corpus is None or memory is None:
        raise InputError("This model recalls no corpus, so there is none to change.")
    keys = [_key_in(corpus, text) for text in removed]
    if keys and np.diff(corpus.sources["span"]).sum() < corpus.ngrams.size:
        raise InputError("A Hugging Face export cannot tell its documents apart. Open its run.")
    documents = {
        content_key([text]): [id for ids in tokenizer.encode_segments(segments) for id in ids]
        for text in map(blank, added)
        if (segments := tokenizer.split(text)) and text
    }
    changed = corpus.changed(memory.spelling, model.network.shape.start_token, documents, keys)
    return dataclasses.replace(model, corpus=changed)


def _key_in(corpus: CorpusIndex, text: str) -> int:
    key = content_key([text])
    return key if corpus.span_of(key) != (0, 0) else content_key([blank(text)])
