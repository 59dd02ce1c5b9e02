"""Finding a base's files, and telling that they are those that a run began with."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from fastweight._errors import InputError, UnavailableError
from fastweight._files import file_sha256
from fastweight._model.shape import RecallingShape
from fastweight._progress import log
from fastweight._recall.spec import RecallSpec
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._versioned_files import hash_json

_CONFIG, _TOKENIZER = "config.json", "tokenizer.json"
_WEIGHTS, _WEIGHT_SHARDS = "model.safetensors", "model*-of-*.safetensors"
_INDEX = "model.safetensors.index.json"
CONFIDENCE = 2
"""How many numbers tell recall's gate how sure a base is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedShape(RecallingShape):
    """The width and the depth are the base's."""

    base: str
    """A name on Hugging Face, or the absolute path of a folder."""
    base_revision: str | None
    base_sha256: str
    """Of its configuration, tokenizer and weights."""
    base_parameters: int
    context: int
    """The most tokens that the base sees at once."""
    recall_spec: RecallSpec = dataclasses.field()  # It inherits no default.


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

    def config(self) -> dict[str, Any]:
        return _read_json(self.folder / _CONFIG)

    def tokenizer(self) -> Tokenizer:
        config, ids = self.config(), list[object]()
        for named in (config.get("eos_token_id"), config.get("bos_token_id")):
            ids += named if isinstance(named, list) else [named]
        return Tokenizer.load_pretrained(self.folder / _TOKENIZER, self.name, ids)


def find_base(name: str, revision: str | None = None) -> BaseFiles:
    """`name` is the absolute path of a folder, or else a repository on Hugging Face."""
    is_folder = os.path.isabs(name)
    wanted = [_CONFIG, _TOKENIZER, _WEIGHTS, _WEIGHT_SHARDS, _INDEX]
    folder = Path(name) if is_folder else _download(name, revision, wanted)
    if not folder.is_dir():
        raise UnavailableError(
            f"There is no folder {name} with the base model. Check the path. If a run's base has "
            "moved, put it or a link to it there again."
        )
    for needed in (_CONFIG, _TOKENIZER):
        if not (folder / needed).is_file():
            raise InputError(
                f"The base {name} has no {needed}. Give a Hugging Face model that has one. A run "
                "of fastweight goes with --init-from."
            )
    weights = _find_weights(folder)
    if not (is_folder or all(path.is_file() for path in weights)):
        _download(name, folder.name, [str(path.relative_to(folder)) for path in weights])
    if not weights:
        raise InputError(
            f"The base {name} has no {_WEIGHTS}. Pickled weights, such as pytorch_model.bin, can "
            "run code and are never loaded. Give a model with safetensors weights."
        )
    return BaseFiles(name, folder, None if is_folder else folder.name, weights)


def _find_weights(folder: Path) -> list[Path]:
    """Those that transformers loads. Saving a model again leaves its former shards behind."""
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    if (index := folder / _INDEX).is_file():
        places = _read_json(index).get("weight_map")
        names: list[Any] = list(places.values()) if isinstance(places, dict) else [places]
        if not all(isinstance(x, str) and x == Path(x).name for x in names):
            raise InputError(f"{index} does not list the files beside it. Restore it.")
        return [folder / name for name in sorted(set(names))]
    return sorted(folder.glob(_WEIGHT_SHARDS))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it.") from error


def find_unchanged_base(shape: PretrainedShape) -> BaseFiles:
    files = find_base(shape.base, shape.base_revision)
    if files.sha256() == shape.base_sha256:
        return files
    # Releases that ignored the index trained on all the shards, and the gate fits only those.
    merged = files._replace(weights=sorted(files.folder.glob(_WEIGHT_SHARDS)))
    if merged.sha256() != shape.base_sha256:
        raise InputError(
            f"The base {shape.base} has changed since this model was trained on it. Restore its "
            f"files in {files.folder}, or train a new run on it."
        )
    log.warning(
        "This model was trained on a mix of %s and stale shards beside it. Train a new one.",
        shape.base,
    )
    return merged


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        if revision is None:
            return Path(snapshot_download(name, allow_patterns=patterns))
        with disable_progress_bars():  # It is nearly always in the cache by now.
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # Its own errors, and those of whichever HTTP client it uses.
        if revision is not None and _INDEX in patterns:  # Earlier releases cached no index.
            return _download(name, revision, [each for each in patterns if each != _INDEX])
        wanted = "is not a folder" if revision is None else f"is needed at revision {revision}"
        raise UnavailableError(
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
