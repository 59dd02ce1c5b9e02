"""Writing a model for another program, or to share."""

import dataclasses
import os
import pkgutil
import shutil
from pathlib import Path

from fastweight._errors import InputError
from fastweight._files import require_empty, staged_folder
from fastweight._recall.stored_index import StoredIndex
from fastweight._storage.hugging_face_folder import hugging_face_type
from fastweight._storage.model_folder import CONFIG, TOKENIZER, WEIGHTS, StoredModel
from fastweight._storage.model_paths import CORPUS, find_model_folder, open_corpus_of, open_model

_FOR_OTHER_PROGRAMS = {
    "hf": "fastweight._export.hugging_face:export_hugging_face",
    "axiom": "fastweight._axiom.stored:export",
}


def export_model(
    model: Path,
    format: str,
    out: Path,
    tokenizer: Path | None = None,
    with_corpus: bool = False,
) -> tuple[list[str], str]:
    """Fill the new or empty folder `out`. Return the names in it, and what the export recalls."""
    _check_place(out)
    if hugging_face_type(model):
        raise InputError(f"{model} is a Hugging Face folder. Export the model that it came from.")
    stored = open_model(model, tokenizer)
    if with_corpus:
        stored = _with_corpus(stored, model)
    if format == "fastweight":
        _copy_model(model, stored, out)
    else:
        pkgutil.resolve_name(_FOR_OTHER_PROGRAMS[format])(stored, out)
    return sorted(file.name for file in out.resolve().iterdir()), stored.recall


def _with_corpus(stored: StoredModel, path: Path) -> StoredModel:
    if stored.network.recall_mode != "corpus":
        raise InputError(f"{path} was not trained to recall its corpus. Leave out --with-corpus.")
    corpus = open_corpus_of(stored, path, "leaving out --with-corpus")
    return dataclasses.replace(stored, corpus=corpus)


def _copy_model(path: Path, stored: StoredModel, out: Path) -> None:
    if (folder := find_model_folder(path)) is None:
        raise InputError(f"{path} is in Axiom's format, and stays so. Give --format axiom.")
    require_empty(out)
    with staged_folder(out.resolve(), is_private=stored.corpus is not None) as staged:
        for name in (WEIGHTS, CONFIG, TOKENIZER):
            shutil.copyfile(folder / name, staged / name)
        if isinstance(stored.corpus, StoredIndex):
            shutil.copytree(stored.corpus.folder, staged / CORPUS)


def _check_place(out: Path) -> None:
    # The folder is swapped in whole, which would leave the user's shell in a deleted one.
    if os.path.isdir(out) and out.samefile("."):
        raise InputError("Cannot export into the current folder. Give --out a new one.")
    for parent in out.parents:
        if os.path.exists(parent) and not parent.is_dir():
            raise InputError(f"{parent} is not a folder. Give --out another path.")
