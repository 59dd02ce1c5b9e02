"""Where normal lines come from: the text that a model was trained on, and `--normal` files."""

import codecs
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from fastweight._errors import InputError
from fastweight._inference.scoring.spans import cached_spans
from fastweight._inference.scoring.token_rows import Ids
from fastweight._logs.log_lines import add_lines, batches
from fastweight._logs.normal import Normal
from fastweight._logs.places import Tally
from fastweight._progress import Progress, log
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.spelling import unmarked
from fastweight._storage.run_folder import RunFolder
from fastweight._text.documents import ReadOptions, read_documents
from fastweight._text.formats.json_files import parse_json
from fastweight._text.source import STDIN
from fastweight._tokens.token_cache import TokenCache
from fastweight._tokens.tokenizer import Tokenizer

_FEWEST_RECORDS = 20
_TOKENS_AT_ONCE, _MOST_REJOINED_TOKENS = 1 << 16, 1 << 20
_PRINTED = re.compile(r" *(?:\d+\.\d\d!|\+[\d,]+ ) .*?:\d+  +(.*?)(?:  \([\d,]+ times\))?$")


def trained_lines(
    run: RunFolder | None, corpus: CorpusIndex | None, tokenizer: Tokenizer, progress: Progress
) -> Tally:
    """A run has its validation lines too, which may be the only ones of their kind."""
    parts: Iterator[Ids]
    if run is not None and run.data.is_dir():
        cache = TokenCache.open(run.data)
        tokenizer, total = cache.tokenizer, cache.tokens
        parts = _cached_tokens(cache)
    elif corpus is not None:
        log.info(
            "Without its run's data folder, the model lacks the lines held out for validation."
        )
        tokens, total = corpus.ngrams.successors, corpus.ngrams.size
        starts = range(0, total, _TOKENS_AT_ONCE)
        parts = (unmarked(tokens[x : x + _TOKENS_AT_ONCE].astype(np.int64)) for x in starts)
    else:
        return Tally()
    spelling = list(tokenizer.vocabulary)
    if tokenizer.start_token is not None:
        spelling[tokenizer.start_token] = b"\n"
    tally, documents = Tally(), 0
    with progress.task("Learning the normal lines", total) as update:

        def spelled() -> Iterator[bytes]:
            nonlocal documents
            for number, ids in enumerate(parts):
                documents += int((ids == tokenizer.start_token).sum())
                update(number * _TOKENS_AT_ONCE, "")
                yield b"".join(map(spelling.__getitem__, ids.tolist()))

        text = codecs.iterdecode(spelled(), "utf-8", "replace")
        add_lines(tally, itertools.chain.from_iterable(batches(text)))
    tally.is_of_records = 2 * documents > tally.shapes.total() > _FEWEST_RECORDS
    return tally


def _cached_tokens(cache: TokenCache) -> Iterator[Ids]:
    streams, start_token = (cache.train, cache.val), cache.tokenizer.start_token
    for stream in streams:
        for start in range(0, len(stream), _TOKENS_AT_ONCE):
            yield stream.read(start, start + _TOKENS_AT_ONCE)
    # Where there is little text, each document's end is held out, from the middle of a line.
    is_all_cut = cache.is_val_held_out and cache.train.documents == cache.val.documents
    if is_all_cut and start_token is not None and cache.tokens <= _MOST_REJOINED_TOKENS:
        heads, ends = (cached_spans(stream, start_token, len(stream)) for stream in streams)
        for head, end in zip(heads, ends, strict=False):
            yield np.concatenate([[start_token], head.ids, end.ids])


class NormalLines:
    """What is normal at the moment."""

    def __init__(self, trained: Tally, paths: Sequence[str], options: ReadOptions) -> None:
        for path in paths:
            if path == STDIN or not os.path.exists(path):
                raise InputError(f"--normal needs a file or folder, and there is no {path}.")
        self._trained = trained
        self.only_messages = trained.is_of_records and not trained.has_json
        self.as_trained = Normal([trained])
        self._options = dataclasses.replace(options, include=(), exclude=())
        self._stamps = {path: _stamp(path) for path in paths}
        self._tallies = {path: self._read(path) for path in paths}
        self._normal = Normal([trained, *self._tallies.values()]) if paths else self.as_trained

    def current(self) -> Normal:
        for path, old in self._stamps.items():
            if (stamp := _stamp(path)) == old:
                continue
            self._stamps[path] = stamp
            try:
                self._tallies[path] = self._read(path)
            except InputError as error:  # An editor may be replacing it. The watch must go on.
                log.warning("%s Its earlier lines stay normal.", error)
            else:
                self._normal = Normal([self._trained, *self._tallies.values()])
                log.info("Read %s again.", path)
        return self._normal

    def _read(self, path: str) -> Tally:
        tally = Tally()
        if os.path.isfile(path) and not os.path.getsize(path):
            return tally
        for document in read_documents([path], self._options, []):
            lines = itertools.chain.from_iterable(batches(document.pieces()))
            add_lines(tally, map(_as_logged, lines), self.only_messages)
        return tally


def _as_logged(line: str) -> str:
    """An alert may have been pasted as `score` printed it."""
    if row := _PRINTED.match(line):
        return row[1]
    record = parse_json(line)[0] if line.startswith('{"path": ') else None
    return str(record.get("text")) if isinstance(record, dict) and "kind" in record else line


def _stamp(path: str) -> object:
    """It changes when the file does, or any in the folder. That of a pipe never changes."""
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    try:
        files = [(file, os.stat(file)) for file in (path, *inside) if os.path.isfile(file)]
    except OSError:
        return None
    return [(file, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for file, x in files]
