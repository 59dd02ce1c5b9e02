"""Works out what the user means by MODEL, and loads it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from fastweight._errors import InputError
from fastweight._model.digest import weights_digest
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

_AXIOM_WINDOW = 128  # The sidecar does not record it, and Axiom's trainer allows no more.
_KINDS = "Give a run folder, a model folder or an Axiom .bin file."


def is_axiom_file(path: Path) -> bool:
    return os.path.isfile(path) and (
        path.suffix == ".bin" or os.path.isfile(path.with_suffix(".meta.json"))
    )


def open_model(path: StrPath, tokenizer: StrPath | None = None) -> StoredModel:
    """Load a run's best model, a model folder or an Axiom checkpoint onto the CPU."""
    path = Path(path)
    with _explaining_read_errors(path):
        if is_axiom_file(path):
            return _open_axiom(path, None if tokenizer is None else Path(tokenizer))
        folder = find_model_folder(path)
    if tokenizer is not None:
        raise InputError(
            f"{path} has its own tokenizer. Leave out --tokenizer, which is for Axiom .bin files."
        )
    return load_export(folder) if hugging_face_type(folder) else load_model(folder)


def open_weights(path: Path, axiom_tokenizer: StrPath | None) -> tuple[Weights, Tokenizer]:
    """To start a run from. Those of a run or a model folder stay on the disk until used."""
    with _explaining_read_errors(path):
        folder = None if is_axiom_file(path) else find_model_folder(path)
    if folder is not None and not hugging_face_type(folder):
        return read_model(folder, on_demand=True)[:2]
    model = open_model(path, None if folder else axiom_tokenizer)
    network = model.network
    weights = Weights(network.shape, network.seed, network.frozen_digest, network.stored_tensors())
    return weights, model.tokenizer


@contextlib.contextmanager
def _explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_KINDS}") from error


def find_model_folder(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"There is no model at {path}: it does not exist. {_KINDS}")
    run = RunFolder(path)
    for folder in (run.best, path):
        # With one of them lost it is still a model, though a damaged one.
        if sum((folder / name).is_file() for name in (WEIGHTS, CONFIG, TOKENIZER)) >= 2:
            return folder
    if run.is_run or (run.data / MANIFEST).is_file():
        raise InputError(
            f"The run {path} has no model yet. `fastweight train --out {path}` goes on to its "
            "first evaluation or, with --stop-after 1, rebuilds a model that was lost. A run that "
            "has diverged has to start anew with a lower --lr."
        )
    if (path / "model.bin").is_file():
        raise InputError(f"{path} holds an Axiom model. Give its file, {path / 'model.bin'}.")
    if path.name == WEIGHTS:
        raise InputError(f"{path} is only a part of a model. Give its folder, {path.parent}.")
    raise InputError(f"{path} is not a model. {_KINDS}")


def _open_axiom(path: Path, tokenizer: Path | None) -> StoredModel:
    from fastweight._axiom.files import read_axiom

    network, tokenizer_path, sidecar = read_axiom(path, tokenizer)
    return StoredModel(
        network.eval(),
        Tokenizer.load(tokenizer_path, add_start_token=False),
        _AXIOM_WINDOW,
        weights_digest(network.stored_tensors()),
        sidecar.val_ce,
    )
