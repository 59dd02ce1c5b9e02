"""The index of a run's training tokens, as a folder of memory-mapped arrays.

The stream is cut into *pieces*: a document, or a part of a long one. The index holds each distinct
piece once, and the pieces of one *source* (a file or record) side by side, so that one span of
positions hides a source from its own lookups.
"""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from fastweight._errors import InputError
from fastweight._files import file_sha256, staged_folder
from fastweight._progress import SILENT, Progress, log
from fastweight._recall.contexts import Context, Marked, Spelling, spelling_of, unmarked
from fastweight._recall.ngram_index import (
    MOST_POSITIONS,
    NgramIndex,
    context_keys,
    directory_row,
    index_stream,
    merge_indexes,
)
from fastweight._recall.spec import FIRST_SPEC
from fastweight._tokens.token_cache import TokenCache
from fastweight._versioned_files import read_versioned, write_versioned

FORMAT, VERSION, MANIFEST = "fastweight corpus index", 3, "index.json"
INDEX_FOLDER = "recall"
"""In the folder of a token cache's shards."""
MOST_TOKENS = MOST_POSITIONS
_ARRAYS = ("keys", "successors", "directory", "pieces", "sources")
_LONGEST_PIECE = 1 << 20
_HASHED_AT_ONCE = 1 << 15

# Spans are positions in the index. A piece that did not fit has a position of -1.
_PIECE = np.dtype([("in_stream", "<i8"), ("position", "<i8"), ("source_span", "<i8", 2)])
_SOURCE = np.dtype([("key", "<u8"), ("span", "<i8", 2)])


def upgrade(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["version"] < 3:
        return manifest | {"contexts": [each.to_json() for each in FIRST_SPEC.contexts]}
    return manifest


class CorpusIndex:
    def __init__(self, folder: Path, corpus: str, contexts: Sequence[Context]) -> None:
        """Open and check the index of the token cache whose digest is `corpus`."""
        manifest = upgrade(read_versioned(folder / MANIFEST, FORMAT, VERSION, "Build it again."))
        if manifest["corpus"] != corpus:
            raise InputError(f"{folder} is the index of another corpus.")
        if manifest["contexts"] != [each.to_json() for each in contexts]:
            raise InputError(f"{folder} was built for other contexts than the model's.")
        paths = [folder / f"{name}.npy" for name in _ARRAYS]
        for path in paths:
            if not path.is_file() or manifest[path.name] != file_sha256(path):
                raise InputError(f"{path} is missing or does not match its checksum.")
        keys, successors, directory, self.pieces, self._sources = (
            np.asarray(np.load(path, mmap_mode="r")) for path in paths
        )
        self.folder, self._corpus, self.contexts = folder.absolute(), corpus, contexts
        self.ngrams = NgramIndex(keys, successors, 0, directory)

    def __deepcopy__(self, memo: object) -> "CorpusIndex":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle names the folder. It would otherwise hold the whole corpus."""
        return CorpusIndex, (self.folder, self._corpus, self.contexts)

    def span_of(self, key: int) -> tuple[int, int]:
        """The positions of the source with this hash, which are none if it is not in the corpus."""
        place = self._sources["key"].searchsorted(np.uint64(key))
        if place == len(self._sources) or self._sources["key"][place] != key:
            return 0, 0
        start, stop = self._sources["span"][place].tolist()
        return start, stop

    def joined_with(
        self, ids: npt.NDArray[np.int32], start_token: int, keys: Sequence[int], spelling: Spelling
    ) -> "CorpusIndex":
        """A copy in memory that also holds more documents, whose sources have these `keys`."""
        added = index_stream(ids, start_token, self.contexts, spelling)
        ngrams = merge_indexes([self.ngrams, added._replace(first=self.ngrams.stop)])
        sources = np.array([(key, (self.ngrams.stop, ngrams.stop)) for key in keys], _SOURCE)
        sources = np.concatenate([self._sources, sources])
        return IndexInMemory(ngrams, self.contexts, sources[sources["key"].argsort()])


class IndexInMemory(CorpusIndex):
    """One that has no folder."""

    def __init__(
        self,
        ngrams: NgramIndex,
        contexts: Sequence[Context],
        sources: npt.NDArray[Any] | None = None,
    ) -> None:
        self.ngrams, self.contexts = ngrams, contexts
        self._sources = np.empty(0, _SOURCE) if sources is None else sources

    def __reduce__(self) -> tuple[object, ...]:
        return IndexInMemory, (self.ngrams, self.contexts, self._sources)


def ensure_index(
    cache: TokenCache, contexts: Sequence[Context], progress: Progress = SILENT
) -> CorpusIndex:
    """It follows from the tokens alone, so a damaged one is built again to the same bytes."""
    folder = cache.folder / INDEX_FOLDER
    if folder.exists():
        try:
            return CorpusIndex(folder, cache.digest, contexts)
        except InputError as error:
            log.warning("Building the corpus index again. %s", error)
            shutil.rmtree(folder)
    with progress.task("Indexing", None), staged_folder(folder) as staged:
        tokens, pieces, sources = _lay_out(cache)
        spelling = spelling_of(cache.tokenizer.vocabulary)
        directory = _write_keys(staged / "keys.npy", tokens, contexts, spelling)
        np.save(staged / "directory.npy", directory)
        np.save(staged / "successors.npy", np.roll(unmarked(tokens), -1))
        np.save(staged / "pieces.npy", pieces)
        np.save(staged / "sources.npy", sources)
        checksums = {path.name: file_sha256(path) for path in sorted(staged.iterdir())}
        manifest = {"corpus": cache.digest, "contexts": [each.to_json() for each in contexts]}
        write_versioned(staged / MANIFEST, FORMAT, VERSION, manifest | checksums)
    if (pieces["position"] < 0).any():
        log.info(
            f"The corpus index is full with {len(tokens):,} of the {len(cache.train):,} tokens. "
            "The rest are trained on too, but cannot be recalled from the corpus."
        )
    if not cache.has_sources:
        log.info(
            "This token cache is from before recall, so a training file that is scored will recall "
            "its own copy. A run in a new --out folder does not have that fault."
        )
    return CorpusIndex(folder, cache.digest, contexts)


def _cut_into_pieces(cache: TokenCache) -> Iterator[tuple[int, Marked]]:
    """Each piece's place in the stream, and its tokens."""
    start_token, at = cache.tokenizer.start_token, 0
    while len(ids := cache.train.read(at, at + _LONGEST_PIECE).astype(np.int32)):
        (openers,) = np.nonzero(ids == start_token)
        ids[openers] = ~ids[openers]
        pieces = np.split(ids, openers[openers > 0])
        is_cut_short = len(pieces) > 1 and at + len(ids) < len(cache.train)
        for piece in pieces[: len(pieces) - is_cut_short]:
            yield at, piece
            at += len(piece)


def _lay_out(cache: TokenCache) -> tuple[Marked, npt.NDArray[Any], npt.NDArray[Any]]:
    """The tokens in the order of the index, and the tables of pieces and sources."""
    distinct: dict[bytes, int] = {}
    kept: list[Marked] = []
    room = MOST_TOKENS

    def describe() -> Iterator[tuple[int, int, bool]]:
        nonlocal room
        for in_stream, piece in _cut_into_pieces(cache):
            digest = hashlib.blake2b(piece.data, digest_size=16).digest()
            if digest not in distinct:
                room -= len(piece)
                if room >= 0:
                    distinct[digest] = len(kept)
                    kept.append(piece.copy())
            yield in_stream, distinct.get(digest, -1), piece[0] < 0

    in_stream, number, opens = np.fromiter(describe(), (np.int64, 3)).T
    is_kept, keys = number >= 0, cache.training_sources()[opens.cumsum() - 1]
    # A piece that several sources share lies with the first of them.
    owners = keys[is_kept][np.unique(number[is_kept], return_index=True)[1]]
    order, sizes = owners.argsort(kind="stable"), np.array([len(piece) for piece in kept])
    edges = np.append(0, sizes[order].cumsum())
    source_keys, firsts = np.unique(owners[order], return_index=True)
    sources = np.empty(len(source_keys), _SOURCE)
    sources["key"] = source_keys
    sources["span"] = np.column_stack([edges[firsts], np.append(edges[firsts[1:]], edges[-1])])
    pieces = np.empty(len(in_stream), _PIECE)
    pieces["in_stream"] = in_stream
    pieces["position"] = np.where(is_kept, edges[order.argsort()][number], -1)
    pieces["source_span"] = (
        sources["span"][source_keys.searchsorted(owners)][number] * is_kept[:, None]
    )
    return np.concatenate([kept[each] for each in order]), pieces, sources


def _write_keys(
    path: Path, tokens: Marked, contexts: Sequence[Context], spelling: Spelling
) -> npt.NDArray[np.int32]:
    """A row at a time, so that memory holds only one. Returns their directory."""
    keys, directory = np.empty(len(tokens), "<i8"), []
    with path.open("wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": (len(contexts), len(keys))}
        np.lib.format.write_array_header_1_0(file, header)
        for context in contexts:
            for start in range(0, len(keys), _HASHED_AT_ONCE):
                stop = min(start + _HASHED_AT_ONCE, len(keys))
                text = tokens[max(0, start - context.length) : stop]
                ((_, hashes),) = context_keys(text, stop - start, [context], spelling)
                keys[start:stop] = hashes | np.arange(start, stop)
            keys.sort()
            file.write(keys.data)
            directory.append(directory_row(keys))
    return np.stack(directory)
