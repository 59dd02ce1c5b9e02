"""Finding the corpus that a model recalls: in its run, or where `export --with-corpus` put it."""

import dataclasses
from pathlib import Path

from fastweight._errors import InputError
from fastweight._progress import log
from fastweight._storage.model_folder import StoredModel
from fastweight._storage.model_paths import StrPath, find_run
from fastweight._tokens.corpus_index import CorpusIndex, index_folder
from fastweight._tokens.token_cache import MANIFEST, TokenCache

CORPUS = "corpus"
"""The index's folder in an exported model."""


def with_recall(model: StoredModel, path: StrPath, recall: str | None) -> StoredModel:
    """The model from `path`, recalling what `recall` names, or by default all that it can."""
    trained = model.network.recall_mode
    if recall not in (None, "corpus", "document"):
        raise InputError(f"--recall cannot be {recall!r} here. Give corpus or document.")
    if recall is not None and trained not in (recall, "corpus"):
        raise InputError(
            f"{path} was trained with --recall {trained}, so it cannot recall the {recall}. "
            "Leave out --recall."
        )
    if trained != "corpus" or recall == "document":
        return model
    corpus = open_corpus_of(model, path, "--recall document")
    if corpus is None:
        problem = f"{path} does not hold the corpus that it was trained on"
        if recall == "corpus":
            raise InputError(f"{problem}. Give its run folder, or leave out --recall.")
        log.info("%s, so it recalls only the document.", problem)
    return dataclasses.replace(model, corpus=corpus)


def open_corpus_of(model: StoredModel, path: StrPath, way_without: str) -> CorpusIndex | None:
    run, digest = find_run(path), model.corpus_digest or ""
    try:
        if run is not None and (run.data / MANIFEST).exists():
            return CorpusIndex(index_folder(TokenCache.open(run.data)), digest)
        return CorpusIndex(Path(path, CORPUS), digest) if Path(path, CORPUS).exists() else None
    except InputError as error:
        cure = "Export it again" if run is None else f"`fastweight train --out {run.path}` mends it"
        raise InputError(
            f"The model's corpus index cannot be used. {error} {cure}; {way_without} does "
            "without it."
        ) from error
