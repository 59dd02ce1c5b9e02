"""Reading back what `export --format hf` wrote. None of the folder's code is run."""

import json
from pathlib import Path

import numpy as np

from fastweight._errors import InputError
from fastweight._files import refuse_newer_version
from fastweight._model.architectures import find_architecture
from fastweight._model.building import build_network
from fastweight._model.digest import weights_digest
from fastweight._storage.model_folder import CONFIG, TOKENIZER, WEIGHTS, StoredModel
from fastweight._storage.tensor_files import read_noted_tensors
from fastweight._tokens.corpus_index import IndexInMemory
from fastweight._tokens.ngram_index import build_index
from fastweight._tokens.tokenizer import Tokenizer

MODEL_TYPE, VERSION = "fastweight", 3
_UNRECORDED_WINDOW = 64


def hugging_face_type(folder: Path) -> str | None:
    """The `model_type` of a folder for transformers. Our own model folders have none."""
    try:
        return json.loads((folder / CONFIG).read_bytes()).get("model_type")
    except (OSError, ValueError, AttributeError):
        return None


def load_export(folder: Path) -> StoredModel:
    config = json.loads((folder / CONFIG).read_bytes())
    if config["model_type"] != MODEL_TYPE:
        raise InputError(
            f"{folder} is a Hugging Face model, but not one of fastweight. To use it, train on it "
            f"with `fastweight train CORPUS --base {folder}`."
        )
    refuse_newer_version(folder, config.get("format_version"), VERSION)
    tensors, _ = read_noted_tensors(folder / WEIGHTS)
    corpus = tensors.pop("corpus", None)
    weights = {name.removeprefix("network."): each for name, each in tensors.items()}
    tokenizer = Tokenizer.load(folder / TOKENIZER, add_start_token=False)
    try:
        network = build_network(find_architecture(None).shape_type(**config["shape"]))
        if tokenizer.vocab_size != network.shape.vocab_size:
            raise ValueError(f"{TOKENIZER} is not the one that it was trained with")
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The model in {folder} is damaged: {error}. Export it again.") from error
    network.check_fit(weights, None, folder)
    network.load_stored(weights)
    index = None
    if corpus is not None:
        ids = corpus.numpy()
        marked = np.where(ids == network.shape.start_token, ~ids, ids)
        index = IndexInMemory(
            build_index(np.append(marked, marked[0]), len(marked), tokenizer.spelling)
        )
    digest = weights_digest(network.stored_tensors())
    return StoredModel(network.eval(), tokenizer, _UNRECORDED_WINDOW, digest, corpus=index)
