"""Works out what the user means by MODEL, loads it, and finds the corpus that it recalls."""

import contextlib
import dataclasses
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastweight._errors import DamagedFileError, InputError
from fastweight._model.network import Weights
from fastweight._model.shape import recall_spec_of
from fastweight._progress import log
from fastweight._recall.stored_index import INDEX_FOLDER, StoredIndex
from fastweight._storage.hugging_face_folder import hugging_face_type, load_export
from fastweight._storage.model_folder import (
    CONFIG,
    TOKENIZER,
    WEIGHTS,
    StoredModel,
    load_model,
    read_model,
)
from fastweight._storage.run_folder import RunFolder, find_run
from fastweight._text.wording import for_the_shell
from fastweight._tokens.token_cache import MANIFEST, Manifest
from fastweight._tokens.tokenizer import Tokenizer

StrPath = str | os.PathLike[str]

# It opens the files of another program, and gives None for any others.
_OTHER_OPENER = "fastweight._axiom.stored:open_checkpoint"
_KINDS = "Give a run folder, a model folder or an Axiom .bin file."
CORPUS = "corpus"
"""The index's folder in an exported model."""


class Origin(NamedTuple):
    """A model to start a run from."""

    weights: Weights
    tokenizer: Tokenizer


def open_model(path: StrPath, tokenizer: StrPath | None = None) -> StoredModel:
    """Load a run's best model, a model folder or another program's checkpoint onto the CPU."""
    if (folder := find_model_folder(Path(path))) is None:
        return _open_other(Path(path), None if tokenizer is None else Path(tokenizer))
    if tokenizer is not None:
        raise InputError(
            f"{path} has its own tokenizer. Leave out --tokenizer, which is for Axiom .bin files."
        )
    return load_export(folder) if hugging_face_type(folder) else load_model(folder)


def open_origin(path: Path, tokenizer: StrPath | None) -> Origin:
    """The weights of a run or a model folder stay on the disk until they are used."""
    folder = find_model_folder(path)
    if folder is not None and not hugging_face_type(folder):
        return Origin(*read_model(folder, on_demand=True)[:2])
    model = open_model(path, None if folder else tokenizer)
    network = model.network
    weights = Weights(network.shape, network.seed, network.frozen_digest, network.stored_tensors())
    return Origin(weights, model.tokenizer)


def find_model_folder(path: Path) -> Path | None:
    """None if the path is neither a run nor a model folder."""
    run = RunFolder(path)
    with _explaining_read_errors(path):
        if not path.exists():
            raise InputError(f"There is no model at {path}: it does not exist. {_KINDS}")
        for folder in (run.best, path):
            # With one of them lost it is still a model, though a damaged one.
            if sum((folder / name).is_file() for name in (WEIGHTS, CONFIG, TOKENIZER)) >= 2:
                return folder
        if not (run.is_run or (run.data / MANIFEST).is_file()):
            return None
    raise InputError(
        f"The run {path} has no model yet. `fastweight train --out {path}` goes on to its first "
        "evaluation or, with --stop-after 1, rebuilds a model that was lost. A run that has "
        "diverged has to start anew with a lower --lr."
    )


def is_project(path: Path) -> bool:
    """What is left of a damaged model must not pass for a project, nor a project for a model."""
    if not path.exists():
        raise InputError(f"There is no model or project at {path}: it does not exist.")
    if (path / ".git").exists() and not _is_ours(path):
        return True
    has_weights = any((path / name).exists() for name in (WEIGHTS, "model.bin"))
    return find_model_folder(path) is None and path.is_dir() and not has_weights


def _is_ours(folder: Path) -> bool:
    """A repository may well have another program's weights and config.json."""
    run = RunFolder(folder)
    configs = filter(os.path.isfile, (folder / CONFIG, run.best / CONFIG))
    return run.is_run or any(b'"fastweight' in each.read_bytes() for each in configs)


def _open_other(path: Path, tokenizer: Path | None) -> StoredModel:
    with _explaining_read_errors(path):
        if model := pkgutil.resolve_name(_OTHER_OPENER)(path, tokenizer):
            return model
    if path.name == WEIGHTS:
        raise InputError(f"{path} is only a part of a model. Give its folder, {path.parent}.")
    raise InputError(f"{path} is not a model. {_KINDS}")


@contextlib.contextmanager
def _explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_KINDS}") from error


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


def open_corpus_of(model: StoredModel, path: StrPath, way_without: str) -> StoredIndex:
    """`way_without` is how the command could do without the corpus, for the messages."""
    run, folder, spec = find_run(path), Path(path, CORPUS), recall_spec_of(model.network.shape)
    assert spec is not None
    if not (folder if run is None else run.data).exists():
        cure = "Give its run folder"
        if run is not None:
            cure = f"`fastweight prepare CORPUS --out {for_the_shell(run.path)}` brings it back"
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
        return StoredIndex(folder, model.corpus_digest or "", spec)
    except InputError as error:
        cure = "Get another copy of the folder"
        if run is not None:
            cure = f"`fastweight prepare --out {for_the_shell(run.path)}` mends it"
        raise DamagedFileError(
            f"The model's corpus index cannot be used. {error} {cure}; {way_without} does "
            "without it."
        ) from error
