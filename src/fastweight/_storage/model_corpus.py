"""Finding the corpus that a model recalls: in its run, or where `export --with-corpus` put it."""

import dataclasses
import shlex
from pathlib import Path

from fastweight._errors import DamagedFileError, InputError
from fastweight._model.shape import recall_spec_of
from fastweight._progress import log
from fastweight._recall.corpus_index import INDEX_FOLDER, CorpusIndex
from fastweight._storage.model_folder import StoredModel
from fastweight._storage.model_paths import StrPath
from fastweight._storage.run_folder import find_run
from fastweight._tokens.token_cache import Manifest

CORPUS = "corpus"
"""The index's folder in an exported model."""


class _NoCorpusError(InputError):
    """The corpus is absent, rather than damaged."""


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
        return dataclasses.replace(model, corpus=None)
    if model.corpus is not None:
        return model
    try:
        return dataclasses.replace(model, corpus=open_corpus_of(model, path, "--recall document"))
    except _NoCorpusError:
        if recall == "corpus":
            raise
    log.info("%s does not hold its training corpus, so it recalls only the document.", path)
    return model


def open_corpus_of(model: StoredModel, path: StrPath, way_without: str) -> CorpusIndex:
    """`way_without` is how the command could do without the corpus, for the messages."""
    run, folder, spec = find_run(path), Path(path, CORPUS), recall_spec_of(model.network.shape)
    assert spec is not None
    if not (folder if run is None else run.data).exists():
        cure = "Give its run folder"
        if run is not None:
            cure = f"`fastweight prepare CORPUS --out {shlex.quote(str(run.path))}` brings it back"
        raise _NoCorpusError(
            f"{path} does not hold its training corpus. {cure}; {way_without} does without it."
        )
    if run is not None:
        try:
            folder = run.data / Manifest.read(run.data).folder / INDEX_FOLDER
        except DamagedFileError as error:
            raise DamagedFileError(
                f"The model's corpus cannot be used, and {way_without} does without it. {error}"
            ) from error
    try:
        return CorpusIndex(folder, model.corpus_digest or "", spec.contexts)
    except InputError as error:
        cure = "Get another copy of the folder"
        if run is not None:
            cure = f"`fastweight prepare --out {shlex.quote(str(run.path))}` mends it"
        raise DamagedFileError(
            f"The model's corpus index cannot be used. {error} {cure}; {way_without} does "
            "without it."
        ) from error
