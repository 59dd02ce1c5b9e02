"""Works out what the user means by MODEL, and loads it."""

import contextlib
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastweight._errors import InputError
from fastweight._model.network import Weights
from fastweight._storage.hugging_face_folder import hugging_face_type, load_export
from fastweight._storage.model_folder import (
    CONFIG,
    TOKENIZER,
    WEIGHTS,
    StoredModel,
    load_model,
    read_model,
)
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.token_cache import MANIFEST
from fastweight._tokens.tokenizer import Tokenizer

StrPath = str | os.PathLike[str]

# Each opens the files of another program, and gives None for any others.
_OTHER_FORMATS = ("fastweight._axiom.stored:open_checkpoint",)
_KINDS = "Give a run folder, a model folder or an Axiom .bin file."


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


def _open_other(path: Path, tokenizer: Path | None) -> StoredModel:
    for opener in _OTHER_FORMATS:
        with _explaining_read_errors(path):
            if model := pkgutil.resolve_name(opener)(path, tokenizer):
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
