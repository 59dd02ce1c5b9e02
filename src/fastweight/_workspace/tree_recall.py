"""A model whose corpus is the files of a tree, as they were at one moment."""

import copy
import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np
import numpy.typing as npt
import torch

from fastweight._inference.generation.memory import Memory
from fastweight._inference.generation.token_healing import TokenHealer
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.suggesting.suggester import Place, Recalled, Suggester
from fastweight._plan.threads import usable_cores
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._storage.model_folder import load_model
from fastweight._tokens.spool import content_key
from fastweight._workspace.text_file import Files, Hashes, TextFile, joined

_CHARACTERS_AT_ONCE = 1 << 20
"""Tokenizing and sorting take about a hundred bytes for each."""
_NEARBY_CHARACTERS, _COMMON, _MARGIN_LINES = 1 << 16, 8, 32
_THREADS_OF_A_BASE = min(torch.get_num_threads(), usable_cores(), 4)


class TreeRecall:
    """It never changes, so a request can go on with it while the next one is made."""

    def __init__(self, memory: Memory, healer: TokenHealer | None) -> None:
        """It begins with no files, whatever the model was trained on."""
        self.memory, self.healer = memory, healer
        self.suggester = self.new_suggester()
        self._network, self._tokenizer = memory._stored.network, memory._stored.tokenizer
        document = memory._scorer.document
        assert document is not None
        self._spelling = document.spelling
        self.corpus = CorpusIndex.empty(document.spec, document.spelling)
        self._files: Files = {}
        self._names = joined([])

    @classmethod
    def load(cls, folder: Path) -> Self:
        """For a model of our own. Only a base gains from a second thread."""
        torch.set_num_threads(1)
        model = load_model(folder)
        model.network.get_ready(may_quantise=True)
        model.network.keep_threads(_THREADS_OF_A_BASE)
        return cls(Memory(model, Scorer(model.network)), TokenHealer(model.tokenizer))

    def new_suggester(self) -> Suggester:
        return Suggester(self.memory, self.healer)

    def following(self, files: Files) -> Self:
        """The same model with these files. Only those that differ are indexed again."""
        added = [path for path, file in files.items() if self._files.get(path) is not file]
        removed = [_key(path) for path in self._files.keys() - files.keys()]
        if not (added or removed):
            return self
        changed, start_token = copy.copy(self), self._network.shape.start_token
        vars(changed).pop("_pairs", None)
        removed += map(_key, added)
        with ThreadPoolExecutor(1) as ahead:  # It tokenizes while this thread indexes.
            for ids in ahead.map(self._encode, _batches(added, files)):
                changed.corpus = changed.corpus.changed(self._spelling, start_token, ids, removed)
                removed = []
        changed._files, changed._names = files, np.sort(joined(x.names for x in files.values()))
        return changed

    def read(
        self, prefix: str, suffix: str, path: str | None = None, stops: Sequence[str] = ()
    ) -> Place:
        """The text around the cursor hides the file at `path`, or else the part that is like it."""
        hidden = self.corpus.span_of(_key(path)) if path else self._part_like(prefix, suffix)
        has_name = functools.partial(self._has_name, self._files.get(path or ""))
        recalled = Recalled(self.corpus, hidden, None if self._network.is_well_read else has_name)
        return self.suggester.read(prefix, suffix, "", stops, recalled)

    def _encode(self, files: Files) -> dict[int, npt.NDArray[np.int32]]:
        segments = {_key(path): self._tokenizer.split(file.text) for path, file in files.items()}
        encoded = iter(self._tokenizer.encode_segments([*chain(*segments.values())]))
        return {
            key: np.fromiter(chain(*islice(encoded, len(own))), np.int32)
            for key, own in segments.items()
        }

    def _has_name(self, hidden: TextFile | None, name: str) -> bool:
        first, stop = self._names.searchsorted([hash(name), hash(name) + 1])
        return bool(
            stop - first > 1 or (stop > first and not (hidden and hash(name) in hidden.names))
        )

    @functools.cached_property
    def _pairs(self) -> tuple[Hashes, Hashes]:
        """All the pairs of lines, sorted, and the number of each one's file."""
        each = list(map(_line_pairs, self._files.values()))
        pairs, owners = joined(each), np.arange(len(each)).repeat(list(map(len, each)))
        order = pairs.argsort()
        return pairs[order], owners[order]

    def _part_like(self, prefix: str, suffix: str) -> tuple[int, int]:
        """The span from which an editor has taken this text, if it did not name the file."""
        pairs, owners = self._pairs
        nearby = TextFile(prefix[-_NEARBY_CHARACTERS:] + suffix[:_NEARBY_CHARACTERS])
        sent = np.unique(_line_pairs(nearby))
        sent = sent[pairs.searchsorted(sent, "right") - pairs.searchsorted(sent) <= _COMMON]
        found = map(slice, pairs.searchsorted(sent), pairs.searchsorted(sent, "right"))
        if not (votes := [owner for each in found for owner in set(owners[each].tolist())]):
            return 0, 0
        owner = np.bincount(votes).argmax()
        if 2 * votes.count(owner) < len(sent):
            return 0, 0
        path, file = list(self._files.items())[owner]
        (shared,) = np.nonzero(np.isin(_line_pairs(file), sent))
        start, stop = self.corpus.span_of(_key(path))
        line_numbers = self._breaks[self.corpus.ngrams.successors[start:stop]].cumsum()
        ends = line_numbers.searchsorted([shared[0] - _MARGIN_LINES, shared[-1] + _MARGIN_LINES])
        return start + int(ends[0]), start + int(ends[1])

    @functools.cached_property
    def _breaks(self) -> Hashes:
        return np.array([token.count(b"\n") for token in self._tokenizer.vocabulary])


def _line_pairs(file: TextFile) -> Hashes:
    """Similar files share many lines, but seldom in the same order."""
    return file.lines[:-1] << 31 ^ file.lines[1:]


def _key(path: str) -> int:
    return content_key([os.fsencode(path).hex()])


def _batches(paths: list[str], files: Files) -> Iterator[Files]:
    """At least one."""
    batch, size = dict[str, TextFile](), 0
    for path in paths:
        if size > _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = {}, 0
        batch[path] = files[path]
        size += len(files[path].text)
    yield batch
