"""What a model has read, and the file that keeps it."""

import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._files import expand_home, may_replace
from fastweight._inference.scoring.scorer import Scorer
from fastweight._model.building import weights_digest
from fastweight._optim.optimizer_state import optimizer_tensors, restore_optimizer
from fastweight._progress import Progress
from fastweight._storage.model_folder import StoredModel
from fastweight._storage.tensor_files import read_noted_tensors, write_tensors
from fastweight._text.documents import Document
from fastweight._versioned_files import hash_json, refuse_newer_version

FORMAT, VERSION = "fastweight-memory", 2
_REMAKE = "Delete it, and read the text again with --save-memory."


class Memory:
    """What a model has read: its fast weights, the text for recall, and all that it has learned.

    It comes from `Model.read` or `Model.load_memory`; the constructor is private. With recall it
    holds the text itself, up to about a million tokens. Using it does not change it.
    """

    def __init__(self, stored: StoredModel, scorer: Scorer, tail: str = "") -> None:
        self._stored, self._scorer = stored, scorer
        self._tail = tail
        """The end of the text, still unread because what follows may change its tokens."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which only the same model can load."""
        scorer, evaluator = self._scorer, self._scorer.evaluator
        destination = Path(expand_home(path))
        check_destination(destination)
        tensors = {"pending": torch.from_numpy(scorer.pending)}
        tensors |= _under("state", scorer.network.state_tensors(scorer.state))
        if scorer.document is not None:
            text, first = scorer.document.text()
            tensors |= {"text": torch.from_numpy(text), "text_position": torch.tensor(first)}
        if evaluator:
            tensors |= _under("weights", evaluator.network.stored_tensors())
            tensors |= _under("slow_weights", evaluator.slow_weights)
            tensors |= _under("optimizer", optimizer_tensors(evaluator.optimizer))
        note = {
            "format": FORMAT,
            "version": VERSION,
            "model": identity(self._stored),
            "tail": self._tail,
            "rate": evaluator.rate if evaluator else 0.0,
            "steps": evaluator.steps if evaluator else 0,
        }
        note["sha256"] = _checksum(note, tensors)
        write_tensors(destination, tensors, json.dumps(note), is_private=True)


def for_model(memory: Memory, stored: StoredModel) -> Memory:
    """The same memory, going on with the corpus that `stored` recalls, or with none."""
    scorer = copy.copy(memory._scorer)
    scorer.corpus = stored.corpus
    return Memory(stored, scorer, memory._tail)


def identity(stored: StoredModel) -> list[str]:
    return [stored.digest, stored.tokenizer.digest]


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent} to save the memory in. Create it.")
    if not may_replace(path, _holds_memory):
        raise InputError(f"{path} exists and is not a memory. Save the memory under another name.")


def _holds_memory(path: Path) -> bool:
    try:
        _read_file(path)
    except InputError:
        return False
    return True


def _read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, text = read_noted_tensors(path, f"If it was a memory, it is damaged. {_REMAKE}")
    try:
        note = json.loads(text)
    except ValueError:
        note = None
    if not isinstance(note, dict) or note.get("format") != FORMAT:
        raise InputError(
            f"{path} is not a memory, or is a damaged one. Make one under another name with "
            "`generate --save-memory`."
        )
    return tensors, note


def upgrade(path: Path, note: dict[str, Any], is_whole: bool) -> dict[str, Any]:
    """Version 1 needs no change. It lacks only the text, which its models do not recall."""
    refuse_newer_version(path, note.get("version"), VERSION, None if is_whole else _REMAKE)
    return note


@torch.inference_mode(False)
def load_memory(path: Path, stored: StoredModel) -> Memory:
    if not os.path.isfile(path):
        raise InputError(
            f"There is no memory file at {path}. Check the path, or make one with --save-memory."
        )
    tensors, note = _read_file(path)
    is_whole = note.pop("sha256", None) == _checksum(note, tensors)
    note = upgrade(path, note, is_whole)
    if not is_whole:
        raise InputError(f"{path} does not match its checksum. {_REMAKE}")
    if note["model"] != identity(stored):
        raise InputError(
            f"{path} is the memory of another model, or of this one before it trained further. "
            "Use that model, or read the text again with this one."
        )
    scorer = Scorer(stored.network, note["rate"], corpus=stored.corpus)
    scorer.pending = tensors["pending"].numpy()
    if scorer.document is not None:
        text, first = tensors["text"].numpy(), int(tensors["text_position"])
        scorer.document = scorer.document.with_text(text, first, stored.network.shape.start_token)
    tensors = {name: tensor.to(stored.network.device) for name, tensor in tensors.items()}
    if state := _within("state", tensors):
        try:
            scorer.state = stored.network.restore_state(state)
        except ValueError as error:
            raise InputError(f"{path} does not fit: {error}. Read the text again.") from error
    if evaluator := scorer.evaluator:
        evaluator.network.load_stored(_within("weights", tensors))
        restore_optimizer(evaluator.optimizer, _within("optimizer", tensors))
        evaluator.slow_weights = _within("slow_weights", tensors)
        evaluator.steps = note["steps"]
    return Memory(stored, scorer, note["tail"])


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def _within(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = {name.partition("/"): tensor for name, tensor in tensors.items()}
    return {name: tensor for (start, _, name), tensor in parts.items() if start == prefix}


def _checksum(note: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    # Even contiguous, a tensor of one element or none may have a stride that hides its bytes.
    dense = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    return hash_json([note, weights_digest(dense)])


def continue_reading(scorer: Scorer, ids: list[int]) -> None:
    """Read on in one endless document, opening it if these are its first tokens."""
    if not len(scorer.pending):
        if (start := scorer.network.conventions.start_token) is not None:
            ids = [start, *ids]
        ids = [~ids[0], *ids[1:]] if ids else []
    scorer.absorb(np.array(ids, np.int64))


def read_more(memory: Memory, documents: Iterable[Document], progress: Progress) -> Memory:
    """A new memory, in which each document follows on a new line with no reset between them."""
    scorer, tokenizer = memory._scorer.fork(), memory._stored.tokenizer
    tail, tokens = "", 0
    with progress.task("Reading", None) as update:
        for segment in tokenizer.segments(_joined(memory._tail, documents)):
            ids = tokenizer.encode(tail)
            continue_reading(scorer, ids)
            tail, tokens = segment, tokens + len(ids)
            update(tokens, f"{tokens:,} tokens")
    return Memory(memory._stored, scorer, tail)


def _joined(last: str, documents: Iterable[Document]) -> Iterator[str]:
    yield last
    for document in documents:
        if last and not last.endswith("\n"):
            yield "\n"
        for piece in document.pieces():
            last = piece or last
            yield piece
