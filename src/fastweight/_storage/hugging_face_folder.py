"""Reading back what `export --format hf` wrote. None of the folder's code is run."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fastweight._errors import InputError
from fastweight._model.architectures import find_architecture, read_shape
from fastweight._model.building import build_network, weights_digest
from fastweight._model.shape import recall_spec_of, upgrade_shape
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.indexing import build_index
from fastweight._recall.ngram_index import as_ring
from fastweight._recall.spelling import spelling_of
from fastweight._storage.model_folder import CONFIG, TOKENIZER, WEIGHTS, StoredModel
from fastweight._storage.tensor_files import read_noted_tensors
from fastweight._tokens.tokenizer import Tokenizer, load_if_whole
from fastweight._versioned_files import (
    hash_json,
    read_versioned,
    refuse_newer_version,
    write_versioned,
)

MODEL_TYPE, VERSION = "fastweight", 4
CHECKSUM_FILE = "fastweight-checksum.json"
"""A file of its own, which transformers leaves behind when it saves a changed copy."""
_CHECKSUM_FORMAT, _CHECKSUM_VERSION = "fastweight export checksum", 1
_UNRECORDED_WINDOW = 64
_EXPORT_AGAIN = "Export it again, into a new folder."
_CURE = f"{_EXPORT_AGAIN} If you changed it on purpose, delete its {CHECKSUM_FILE}."


def hugging_face_type(folder: Path) -> str | None:
    """The `model_type` of a folder for transformers. Our own model folders have none."""
    try:
        return json.loads((folder / CONFIG).read_bytes()).get("model_type")
    except (OSError, ValueError, AttributeError):
        return None


def write_checksum(
    folder: Path, shape: Mapping[str, Any], tensors: Mapping[str, Tensor], tokenizer: Tokenizer
) -> None:
    content = {"model": _digest(shape, tensors, tokenizer)}
    write_versioned(folder / CHECKSUM_FILE, _CHECKSUM_FORMAT, _CHECKSUM_VERSION, content)


def _digest(shape: object, tensors: Mapping[str, Tensor], tokenizer: Tokenizer) -> str:
    return hash_json([shape, weights_digest(tensors), tokenizer.digest])


def _check(
    folder: Path, shape: object, tensors: Mapping[str, Tensor], tokenizer: Tokenizer
) -> None:
    if (path := folder / CHECKSUM_FILE).exists():
        stored = read_versioned(path, _CHECKSUM_FORMAT, _CHECKSUM_VERSION, _CURE)
        if stored.get("model") != _digest(shape, tensors, tokenizer):
            raise InputError(f"The model in {folder} is damaged: it fails its checksum. {_CURE}")


@contextlib.contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        fault = error if isinstance(error, ValueError) else f"{CONFIG} has no usable shape"
        raise InputError(f"The model in {folder} is damaged: {fault}. {_EXPORT_AGAIN}") from error


def upgrade(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    refuse_newer_version(folder, config.get("format_version"), VERSION, _EXPORT_AGAIN)
    return config | {"shape": upgrade_shape(find_architecture(None).name, config["shape"])}


def load_export(folder: Path) -> StoredModel:
    config = json.loads((folder / CONFIG).read_bytes())
    if config["model_type"] != MODEL_TYPE and not (folder / CHECKSUM_FILE).exists():
        raise InputError(
            f"{folder} is a Hugging Face model, but not one of fastweight. To use it, train on it "
            f"with `fastweight train CORPUS --base {folder}`."
        )
    with _as_damage(folder):
        shape = read_shape(find_architecture(None).name, upgrade(folder, config)["shape"])
    tensors, _ = read_noted_tensors(folder / WEIGHTS, _EXPORT_AGAIN)
    if (tokenizer := load_if_whole(folder / TOKENIZER, None)) is None:
        raise InputError(f"{folder / TOKENIZER} is missing or damaged. {_EXPORT_AGAIN}")
    with _as_damage(folder):
        network = build_network(shape)
        if tokenizer.vocab_size != shape.vocab_size:
            raise ValueError(f"{TOKENIZER} is not the one that it was trained with")
    _check(folder, config["shape"], tensors, tokenizer)  # It is of the shape as it was stored.
    corpus = tensors.pop("corpus", None)
    weights = {name.removeprefix("network."): each for name, each in tensors.items()}
    network.check_fit(weights, None, folder)
    network.load_stored(weights)
    index = None
    if corpus is not None and (spec := recall_spec_of(shape)):
        spelling = spelling_of(tokenizer.vocabulary)
        ngrams = build_index(as_ring(corpus.numpy(), shape.start_token), spec, spelling)
        index = CorpusIndex(ngrams, spec)
    digest = weights_digest(network.stored_tensors())
    return StoredModel(network.eval(), tokenizer, _UNRECORDED_WINDOW, digest, corpus=index)
