"""Keeps what a base has made of each beginning of a text, so that none is read twice."""

import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastweight._model.pretrained.quantised_llama import Indices, QuantisedLlama

_MOST_OFF_THE_FIRST_PATH, _DROPPED_AT_ONCE = 256, 256
_ROOT = -1


class TokenTree:
    """Each token has a *slot*, and the slots of a text's tokens are its *path*.

    It holds two contexts and 512 tokens more. The tokens that were used longest ago make room.
    """

    def __init__(self, model: QuantisedLlama, context: int) -> None:
        self._model, self._context = model, context
        self._lock = threading.Lock()
        self._claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._usual_capacity = capacity = 2 * context + _MOST_OFF_THE_FIRST_PATH + _DROPPED_AT_ONCE
        self.tokens_read = self.passes = 0
        self._cache = self._model.new_cache(capacity)
        self._hidden = np.empty((capacity, self._model.width), np.float32)
        self._children: dict[tuple[int, int], int] = {}
        """By the parent's slot and the token."""
        self._keys = [(_ROOT, 0)] * capacity
        self._is_read = np.zeros(capacity, bool)
        self._last_use = np.zeros(capacity, np.int64)
        self._free, self._clock = list(reversed(range(capacity))), 0
        self._latest = (np.empty(0, np.int64), np.empty(0, np.int64))

    def claim(self, owner: object, tokens: int) -> None:
        """Make room while `owner` lives. Texts that grow in turns must not push each other out."""
        with self._lock:
            self._claims[owner] = tokens
            needed = sum(self._claims.values()) + self._usual_capacity - 2 * self._context
            if needed > len(self._keys):
                self._grow(needed * 5 // 4 - len(self._keys))

    def _grow(self, slots: int) -> None:
        old, size = self._cache, len(self._keys)
        self._cache = self._model.new_cache(size + slots)
        self._cache[:, :, :size] = old
        self._hidden = np.pad(self._hidden, ((0, slots), (0, 0)))
        self._is_read, self._last_use = (
            np.pad(x, (0, slots)) for x in (self._is_read, self._last_use)
        )
        self._keys += [(_ROOT, 0)] * slots
        self._free[:0] = reversed(range(size, size + slots))

    def unread(self, text: Indices) -> int:
        """How many of its tokens a pass would have to take."""
        with self._lock:
            return len(text) - int(self._is_read[self._known_path(text)].sum())

    def hidden(self, texts: Sequence[Indices], counts: Sequence[int]) -> Tensor:
        """The last layer's output for the last `counts` tokens of each text, in few passes."""
        outputs, paths, aside = list[np.ndarray](), list[Indices](), 0

        def finish() -> None:
            self._read(paths)
            wanted = zip(paths, counts[len(outputs) :], strict=False)
            outputs.extend([self._hidden[path[len(path) - count :]] for path, count in wanted])
            paths.clear()

        with self._lock:
            for text in texts:
                path = self._path(text)
                aside += len(path) - _shared(path, paths[0]) if paths else 0
                if aside > _MOST_OFF_THE_FIRST_PATH:  # Each token of a pass looks at all others.
                    finish()
                    aside = 0
                paths.append(path)
            finish()
        return torch.from_numpy(np.concatenate(outputs))

    def _known_path(self, text: Indices) -> Indices:
        tokens, path = self._latest
        path = path[: _shared(text, tokens)]
        slot, more = int(path[-1]) if len(path) else _ROOT, list[int]()
        for token in text[len(path) :].tolist():
            if (slot := self._children.get((slot, token), _ROOT)) == _ROOT:
                break
            more.append(slot)
        return np.concatenate([path, np.array(more, np.int64)])

    def _path(self, text: Indices) -> Indices:
        path = self._known_path(text)
        self._clock += self._context + 1
        self._last_use[path] = self._clock - np.arange(len(path))  # So a child goes first.
        while len(self._free) < len(text) - len(path):
            self._drop_oldest()
        slot, more = int(path[-1]) if len(path) else _ROOT, list[int]()
        for token in text[len(path) :].tolist():
            key, slot = (slot, token), self._free.pop()
            self._is_read[slot], self._keys[slot] = False, key
            self._last_use[slot] = self._clock - len(path) - len(more)
            self._children[key] = slot
            more.append(slot)
        self._latest = text.copy(), np.concatenate([path, np.array(more, np.int64)])
        return self._latest[1]

    def _drop_oldest(self) -> None:
        (used,) = self._last_use.nonzero()
        oldest = used[self._last_use[used].argsort()[:_DROPPED_AT_ONCE]]
        self._last_use[oldest] = 0
        for slot in sorted(oldest.tolist(), reverse=True):
            del self._children[self._keys[slot]]
            self._free.append(slot)

    def _read(self, paths: Sequence[Indices]) -> None:
        paths = [path for path in paths if not self._is_read[path[-1]]]
        if not paths:
            return
        trunk, branches, parents = paths[0], dict[int, int](), list[int]()
        for path in paths[1:]:
            parent = _shared(path, trunk) - 1
            for slot in path[parent + 1 :].tolist():
                if slot not in branches:
                    branches[slot] = len(trunk) + len(parents)
                    parents.append(parent)
                parent = branches[slot]
        slots = np.concatenate([trunk, np.array(list(branches), np.int64)])
        links = np.concatenate([np.arange(len(trunk)) - 1, np.array(parents, np.int64)])
        own = np.flatnonzero(~self._is_read[slots])
        tokens = np.array([self._keys[slot][1] for slot in slots[own].tolist()])
        self._hidden[slots[own]] = self._model.read(self._cache, slots, links, own, tokens).numpy()
        self._is_read[slots[own]] = True
        self.tokens_read, self.passes = self.tokens_read + len(own), self.passes + 1


def _shared(one: Indices, other: Indices) -> int:
    size = min(len(one), len(other))
    differs = one[:size] != other[:size]
    return int(differs.argmax()) if differs.any() else size
