"""A self-contained model: model.safetensors, config.json and tokenizer.json.

Everything that changes as a model trains is in the weights file, so replacing that one file
updates the folder at a stroke, even while another process reads it.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastweight._errors import DamagedFileError, InputError
from fastweight._files import staged_folder
from fastweight._model.architectures import architecture_of, read_shape
from fastweight._model.building import build_network, weights_digest
from fastweight._model.network import Network, Weights
from fastweight._model.shape import upgrade_shape
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._storage.run_folder import find_run
from fastweight._storage.tensor_files import (
    OpenTensors,
    TensorStream,
    read_noted_tensors,
    write_tensors,
)
from fastweight._text.wording import for_the_shell
from fastweight._tokens.tokenizer import Tokenizer, load_if_whole
from fastweight._versioned_files import pop_checksum, read_versioned, with_checksum, write_versioned

FORMAT, VERSION = "fastweight-model", 7
_CHECKSUM_SINCE = 6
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


class ModelFiles(NamedTuple):
    """What a model folder holds, checked but not yet built into a network."""

    weights: Weights
    tokenizer: Tokenizer
    digest: str
    val_loss: float | None
    settings: Mapping[str, Any]


def save_model(
    folder: Path,
    network: Network,
    tokenizer: Tokenizer,
    settings: Mapping[str, Any],
    *,
    weights: tuple[Mapping[str, Tensor] | TensorStream, str] | None = None,
    step: int = 0,
    loss: float | None = None,
    loss_without_corpus: float | None = None,
) -> None:
    """Write a model, or update one of the same run. `settings` must include its `window`.

    `weights` are tensors to store in place of the network's own, and their digest.
    """
    tensors, digest = weights or (own := network.stored_tensors(), weights_digest(own))
    arch, shape = architecture_of(network.shape).name, network.shape.to_json()
    config = {
        "arch": arch,
        "shape": shape,
        "seed": network.seed,
        "frozen": network.frozen_digest,
        "tokenizer": tokenizer.digest,
        "settings": settings,
    }
    note = {"step": step, "val_loss": loss, "sha256": digest}
    if loss_without_corpus is not None:
        note["val_loss_without_corpus"] = loss_without_corpus
    note = with_checksum(note)

    def write(target: Path) -> None:
        tokenizer.save(target / TOKENIZER)
        write_tensors(target / WEIGHTS, tensors, note=json.dumps(note))
        # Last, since a new version of it demands a checksum that old weights lack.
        write_versioned(target / CONFIG, FORMAT, VERSION, config)

    if folder.is_dir():
        write(folder)
    else:
        with staged_folder(folder) as staged:
            write(staged)


def _cure_of_damage(folder: Path) -> str:
    if (run := find_run(folder)) is None:
        return "Get another copy of the folder, or export it from its run again."
    command = f"fastweight train --out {for_the_shell(run.path)} --stop-after 1"
    return f"This rebuilds it from the run's checkpoint, without training: {command}"


@contextlib.contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        fault = " ".join(str(error).split())
        raise DamagedFileError(
            f"The model in {folder} is damaged: {fault}. {_cure_of_damage(folder)}"
        ) from error


def upgrade(config: dict[str, Any], note: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The note is that of the weights. It may be the newer, if an update was cut short."""
    if config["version"] < _CHECKSUM_SINCE:
        config = {"seed": 0, "frozen": None} | config
        note = note if "checksum" in note else with_checksum(note)
    if config["version"] < 7:
        config = config | {"shape": upgrade_shape(config["arch"], config["shape"])}
    return config, note


def read_model(folder: Path, *, on_demand: bool = False) -> ModelFiles:
    """With `on_demand`, only one of its tensors at a time need be in memory."""
    cure = _cure_of_damage(folder)
    config = read_versioned(folder / CONFIG, FORMAT, VERSION, cure, checksum_since=_CHECKSUM_SINCE)
    tensors: Mapping[str, Tensor]
    if on_demand:
        tensors = opened = OpenTensors(folder / WEIGHTS, cure)
        text = opened.note
    else:
        tensors, text = read_noted_tensors(folder / WEIGHTS, cure)
    digest = weights_digest(tensors)
    with _as_damage(folder):
        config, note = upgrade(config, json.loads(text))
        if not pop_checksum(note, is_required=True) or note["sha256"] != digest:
            raise ValueError(f"{WEIGHTS} does not match its checksum")
        if (tokenizer := load_if_whole(folder / TOKENIZER, str(config["tokenizer"]))) is None:
            raise ValueError(f"{TOKENIZER} is not the one that it was trained with")
        shape = read_shape(config["arch"], config["shape"])
        weights = Weights(shape, config["seed"], config["frozen"], tensors)
        settings = config["settings"] | {"window": int(config["settings"]["window"])}
        return ModelFiles(weights, tokenizer, digest, note["val_loss"], settings)


def load_model(folder: Path) -> StoredModel:
    """Load a model onto the CPU, ready to evaluate."""
    weights, tokenizer, digest, loss, settings = read_model(folder)
    with _as_damage(folder):
        network = build_network(weights.shape, weights.seed)
    network.check_fit(weights.tensors, weights.frozen_digest, folder)
    network.load_stored(weights.tensors)
    return StoredModel(
        network.eval(), tokenizer, settings["window"], digest, loss, settings.get("data")
    )
