"""Finding a base's files, and telling that they are those that a run began with."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from fastweight._errors import InputError
from fastweight._files import file_sha256
from fastweight._model.shape import PretrainedShape
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._versioned_files import hash_json

_CONFIG, _TOKENIZER = "config.json", "tokenizer.json"
_WEIGHTS, _WEIGHT_SHARDS = "model.safetensors", "model*-of-*.safetensors"


class BaseFiles(NamedTuple):
    name: str
    folder: Path
    revision: str | None
    """The commit on Hugging Face, or None for a folder of the user's."""
    weights: list[Path]

    def sha256(self) -> str:
        paths = [self.folder / _CONFIG, self.folder / _TOKENIZER, *self.weights]
        try:
            return hash_json([_sha256(path, _version_of(path)) for path in paths])
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load_pretrained(self.folder / _TOKENIZER, self.name)


def find_base(name: str, revision: str | None = None) -> BaseFiles:
    """`name` is the absolute path of a folder, or else a repository on Hugging Face."""
    is_folder = os.path.isabs(name)
    folder = Path(name) if is_folder else _download(name, revision)
    if not folder.is_dir():
        raise InputError(
            f"There is no folder {name} with the base model. Check the path. If a run's base has "
            "moved, put it or a link to it there again."
        )
    for needed in (_CONFIG, _TOKENIZER):
        if not (folder / needed).is_file():
            raise InputError(
                f"The base {name} has no {needed}. Give a Hugging Face model that has one. A run "
                "of fastweight goes with --init-from."
            )
    weights = list(folder.glob(_WEIGHTS)) or sorted(folder.glob(_WEIGHT_SHARDS))
    if not weights:
        raise InputError(
            f"The base {name} has no {_WEIGHTS}. Pickled weights, such as pytorch_model.bin, can "
            "run code and are never loaded. Give a model with safetensors weights."
        )
    return BaseFiles(name, folder, None if is_folder else folder.name, weights)


def find_unchanged_base(shape: PretrainedShape) -> BaseFiles:
    files = find_base(shape.base, shape.base_revision)
    if files.sha256() != shape.base_sha256:
        raise InputError(
            f"The base {shape.base} has changed since this model was trained on it. Restore its "
            f"files in {files.folder}, or train a new run on it."
        )
    return files


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [_CONFIG, _TOKENIZER, _WEIGHTS, _WEIGHT_SHARDS]
    try:
        if revision is None:
            return Path(snapshot_download(name, allow_patterns=patterns))
        with disable_progress_bars():  # It is nearly always in the cache by now.
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # Its own errors, and those of whichever HTTP client it uses.
        wanted = "is not a folder" if revision is None else f"is needed at revision {revision}"
        raise InputError(
            f"The base {name} {wanted}, and Hugging Face did not give it ({type(error).__name__}). "
            "Check the name, the network and, for a gated model, HF_TOKEN."
        ) from error


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(256)
def _sha256(path: Path, version: tuple[int, ...]) -> str:
    """Planning and building each check the base, and it may have many gigabytes."""
    return file_sha256(path)
