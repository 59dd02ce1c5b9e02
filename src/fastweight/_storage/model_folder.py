"""A self-contained model: model.safetensors, config.json and tokenizer.json.

Everything that changes as a model trains is in the weights file, so replacing that one file
updates the folder at a stroke, even while another process reads it.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fastweight._errors import InputError
from fastweight._files import read_versioned, staged_folder, write_versioned
from fastweight._model.architectures import architecture_of, read_shape
from fastweight._model.building import build_network
from fastweight._model.digest import weights_digest
from fastweight._model.network import Network
from fastweight._storage.tensor_files import read_noted_tensors, write_tensors
from fastweight._tokens.corpus_index import CorpusIndex
from fastweight._tokens.tokenizer import Tokenizer

FORMAT, VERSION = "fastweight-model", 5
WEIGHTS, CONFIG, TOKENIZER = "model.safetensors", "config.json", "tokenizer.json"


@dataclasses.dataclass(frozen=True)
class StoredModel:
    network: Network
    tokenizer: Tokenizer
    window: int
    """The length of the windows that it was trained on."""
    digest: str
    """Identifies the weights."""
    val_loss: float | None = None
    """As its trainer measured it, in nats per token."""
    corpus_digest: str | None = None
    """Identifies the tokens that it was trained on."""
    corpus: CorpusIndex | None = None
    """The index of those tokens, once `with_recall` has found it."""

    @property
    def recall(self) -> str:
        """What it recalls as it stands: corpus, document or off."""
        if self.network.recall_mode == "off":
            return "off"
        return "document" if self.corpus is None else "corpus"


def save_model(
    folder: Path,
    network: Network,
    tokenizer: Tokenizer,
    settings: Mapping[str, Any],
    *,
    weights: Mapping[str, Tensor] | None = None,
    step: int = 0,
    loss: float | None = None,
    loss_without_corpus: float | None = None,
) -> None:
    """Write a model, or update one of the same run. `settings` must include its `window`."""
    weights = network.stored_tensors() if weights is None else weights
    arch, shape = architecture_of(network.shape).name, dataclasses.asdict(network.shape)
    config = {
        "arch": arch,
        "shape": shape,
        "seed": network.seed,
        "frozen": network.frozen_digest,
        "tokenizer": tokenizer.digest,
        "settings": settings,
    }
    note = {"step": step, "val_loss": loss, "sha256": weights_digest(weights)}
    if loss_without_corpus is not None:
        note["val_loss_without_corpus"] = loss_without_corpus

    def write(target: Path) -> None:
        tokenizer.save(target / TOKENIZER)
        write_versioned(target / CONFIG, FORMAT, VERSION, config)
        write_tensors(target / WEIGHTS, weights, note=json.dumps(note))

    if folder.is_dir():
        write(folder)
    else:
        with staged_folder(folder) as staged:
            write(staged)


def load_model(folder: Path) -> StoredModel:
    """Load a model onto the CPU, ready to evaluate."""
    config = read_versioned(folder / CONFIG, FORMAT, VERSION)
    weights, note = read_noted_tensors(folder / WEIGHTS)
    tokenizer = Tokenizer.load(folder / TOKENIZER, add_start_token=False)
    digest = weights_digest(weights)
    try:
        if json.loads(note)["sha256"] != digest:
            raise ValueError(f"{WEIGHTS} does not match its checksum")
        if config["tokenizer"] != tokenizer.digest:
            raise ValueError(f"{TOKENIZER} is not the one that it was trained with")
        shape = read_shape(config["arch"], config["shape"])
        window, loss = int(config["settings"]["window"]), json.loads(note).get("val_loss")
        network = build_network(shape, config.get("seed", 0))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"The model in {folder} is damaged: {' '.join(str(error).split())}. Restore it from "
            "a copy or, if it belongs to a run, run `fastweight train` on that again."
        ) from error
    network.check_fit(weights, config.get("frozen"), folder)
    network.load_stored(weights)
    return StoredModel(
        network.eval(), tokenizer, window, digest, loss, config["settings"].get("data")
    )
