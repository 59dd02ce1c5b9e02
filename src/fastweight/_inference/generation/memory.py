"""What a model has read, and the file that keeps it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._files import expand_home, hash_json, may_replace
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.token_rows import start_token
from fastweight._optim.optimizer_state import optimizer_tensors, restore_optimizer
from fastweight._progress import Progress
from fastweight._storage.model_folder import StoredModel, weights_digest
from fastweight._storage.tensor_files import read_noted_tensors, write_tensors
from fastweight._text.documents import Document

FORMAT, VERSION = "fastweight-memory", 1


class Memory:
    """What a model has read: its fast weights and, if it adapted, all that it learned.

    It comes from `Model.read` or `Model.load_memory`; the constructor is private. Its size does not
    grow with the text, and using it does not change it.
    """

    def __init__(self, stored: StoredModel, reader: Scorer, tail: str = "") -> None:
        self._stored, self._reader = stored, reader
        self._tail = tail
        """The end of the text, still unread because what follows may change its tokens."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which only the same model can load."""
        reader, learner = self._reader, self._reader.learner
        destination = Path(expand_home(path))
        check_destination(destination)
        tensors = {"pending": torch.from_numpy(reader.pending)}
        tensors |= _under("state", reader.state or {})
        if learner:
            tensors |= _under("weights", learner.network.state_dict())
            tensors |= _under("slow_weights", learner.slow_weights)
            tensors |= _under("optimizer", optimizer_tensors(learner.optimizer))
        note = {
            "format": FORMAT,
            "version": VERSION,
            "model": identity(self._stored),
            "tail": self._tail,
            "rate": learner.rate if learner else 0.0,
            "steps": learner.steps if learner else 0,
        }
        note["sha256"] = _checksum(note, tensors)
        write_tensors(destination, tensors, json.dumps(note))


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
    tensors, text = read_noted_tensors(path)
    try:
        note = json.loads(text)
    except ValueError:
        note = None
    if not isinstance(note, dict) or note.get("format") != FORMAT:
        raise InputError(f"{path} is not a memory. Make one with `generate --save-memory`.")
    return tensors, note


@torch.inference_mode(False)
def load_memory(path: Path, stored: StoredModel) -> Memory:
    if not os.path.isfile(path):
        raise InputError(
            f"There is no memory file at {path}. Check the path, or make one with --save-memory."
        )
    tensors, note = _read_file(path)
    if isinstance(version := note.get("version"), int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, but this release reads up to {VERSION}. "
            "Upgrade fastweight."
        )
    if note.pop("sha256", None) != _checksum(note, tensors):
        raise InputError(f"{path} does not match its checksum. Read the text again to remake it.")
    if note["model"] != identity(stored):
        raise InputError(
            f"{path} is the memory of another model, or of this one before it trained further. "
            "Use that model, or read the text again with this one."
        )
    reader = Scorer(stored.network, note["rate"])
    reader.pending = tensors["pending"].numpy()
    tensors = {name: tensor.to(stored.network.head.device) for name, tensor in tensors.items()}
    reader.state = _within("state", tensors) or None
    if learner := reader.learner:
        learner.network.load_state_dict(_within("weights", tensors))
        restore_optimizer(learner.optimizer, _within("optimizer", tensors))
        learner.slow_weights = _within("slow_weights", tensors)
        learner.steps = note["steps"]
    return Memory(stored, reader, note["tail"])


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def _within(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = {name.partition("/"): tensor for name, tensor in tensors.items()}
    return {name: tensor for (start, _, name), tensor in parts.items() if start == prefix}


def _checksum(note: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    # Even contiguous, a tensor of one element or none may have a stride that hides its bytes.
    dense = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    return hash_json([note, weights_digest(dense)])


def continue_reading(reader: Scorer, ids: list[int]) -> None:
    """Read on in one endless document, opening it if these are its first tokens."""
    if not len(reader.pending):
        if (start := start_token(reader.network)) is not None:
            ids = [start, *ids]
        ids = [~ids[0], *ids[1:]] if ids else []
    reader.read(np.array(ids, np.int64))


def read_more(memory: Memory, documents: Iterable[Document], progress: Progress) -> Memory:
    """A new memory, in which each document follows on a new line with no reset between them."""
    reader, tokenizer = memory._reader.fork(), memory._stored.tokenizer
    tail, tokens = "", 0
    with progress.task("Reading", None) as update:
        for segment in tokenizer.segments(_joined(memory._tail, documents)):
            ids = tokenizer.encode(tail)
            continue_reading(reader, ids)
            tail, tokens = segment, tokens + len(ids)
            update(tokens, f"{tokens:,} tokens")
    return Memory(memory._stored, reader, tail)


def _joined(last: str, documents: Iterable[Document]) -> Iterator[str]:
    yield last
    for document in documents:
        if last and not last.endswith("\n"):
            yield "\n"
        for piece in document.pieces():
            last = piece or last
            yield piece
