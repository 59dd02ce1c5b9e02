"""Writing the index of a token cache, in memory that does not grow with its tokens.

The stream is cut into *pieces*: a document, or a part of a long one. The index holds each distinct
piece once. The pieces of one *source* (a file or record) lie side by side, and so do the sources of
one *family* of twins, so that one span of positions hides either from its own lookups.
"""

import functools
import hashlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from fastweight._recall.corpus_index import SOURCE
from fastweight._recall.indexing import context_hashes, drop_faulty_hashing
from fastweight._recall.ngram_index import Integers, KeyFormat, as_ring
from fastweight._recall.spec import RecallSpec
from fastweight._recall.spelling import MULTIPLIER, spelling_of
from fastweight._tokens.reading_rules import finds_twins
from fastweight._tokens.token_cache import TokenCache

Table = npt.NDArray[Any]

_LONGEST_PIECE, _SORTED_AT_ONCE, _HASHED_AT_ONCE = 1 << 20, 1 << 18, 1 << 13
_SPAN = "<i8", 2
# Spans are positions in the index. A piece that did not fit has a position of -1.
_PIECE = np.dtype(
    [("in_stream", "<i8"), ("position", "<i8"), ("source_span", *_SPAN), ("family_span", *_SPAN)]
)


def lay_out(cache: TokenCache, room: int) -> tuple[Table, Table, Integers]:
    """The tables of pieces and sources, and the spans of the stream to index, in order."""
    distinct: dict[bytes, int] = {}
    in_stream, sizes, number, opens = np.fromiter(
        (
            (at, len(ids), distinct.setdefault(_digest(ids), len(distinct)), ids[0] < 0)
            for at, ids in _cut_into_pieces(cache)
        ),
        (np.int64, 4),
    ).T
    # A piece that several sources share lies with the first of them.
    firsts = np.unique(number, return_index=True)[1]
    documents = opens.cumsum()[firsts] - 1
    keys, families = cache.training_sources()[documents], cache.training_families()[documents]
    (kept,) = np.nonzero(_sample(sizes[firsts], room, is_even=finds_twins(cache.reading)))
    kept = kept[np.lexsort((keys[kept], families[kept]))]
    edges = np.append(0, sizes[firsts[kept]].cumsum())
    sources = _sources(keys[kept], edges)

    pieces = np.zeros(len(firsts), _PIECE)
    pieces["position"] = -1
    pieces["position"][kept] = edges[:-1]
    pieces["source_span"][kept] = sources["span"][sources["key"].searchsorted(keys[kept])]
    # Even a piece that did not fit must not see its twins. It may see the rest of its own source.
    hides = (pieces["position"] >= 0) | np.isin(families, families[keys != families])
    ends = [families[kept].searchsorted(families, side) for side in ("left", "right")]
    pieces["family_span"] = edges[np.column_stack(ends)] * hides[:, None]
    pieces = pieces[number]
    pieces["in_stream"] = in_stream
    return pieces, sources, np.c_[in_stream, in_stream + sizes][firsts[kept]]


def _digest(ids: npt.NDArray[np.int32]) -> bytes:
    return hashlib.blake2b(ids.data, digest_size=16).digest()


def _cut_into_pieces(cache: TokenCache) -> Iterator[tuple[int, npt.NDArray[np.int32]]]:
    """Each piece's place in the stream, and its marked tokens."""
    start_token, at = cache.tokenizer.start_token, 0
    while len(ids := cache.train.read(at, at + _LONGEST_PIECE).astype(np.int32)):
        (openers,) = np.nonzero(ids == start_token)
        ids[openers] = ~ids[openers]
        pieces = np.split(ids, openers[openers > 0])
        is_cut_short = len(pieces) > 1 and at + len(ids) < len(cache.train)
        for piece in pieces[: len(pieces) - is_cut_short]:
            yield at, piece
            at += len(piece)


def _sample(sizes: Integers, room: int, is_even: bool) -> npt.NDArray[np.bool_]:
    """Which pieces fit. A cache of an earlier release keeps its first ones, as it did then."""
    order = np.arange(len(sizes))
    if is_even:  # The multiples of the golden ratio leave no large gaps, wherever they stop.
        order = (order.astype(np.uint64) * MULTIPLIER).argsort()
    return (sizes[order].cumsum() <= room)[order.argsort()]


def _sources(keys: npt.NDArray[np.uint64], edges: Integers) -> Table:
    """Of pieces that have these keys, and lie between these edges."""
    is_new = np.append(True, keys[1:] != keys[:-1])
    sources, bounds = np.empty(is_new.sum(), SOURCE), edges[np.append(is_new, True)]
    sources["key"], sources["span"] = keys[is_new], np.c_[bounds[:-1], bounds[1:]]
    return sources[sources["key"].argsort()]


def write_tokens(path: Path, cache: TokenCache, parts: Integers, spec: RecallSpec) -> None:
    """A start token ends them, as it ends each document."""
    dtype = KeyFormat(spec.key_bytes, 0).id_dtype(cache.tokenizer.vocab_size)
    with path.open("wb") as file:
        _write_header(file, dtype, int(np.diff(parts).sum()) + 1)
        for start, stop in parts.tolist():
            file.write(cache.train.read(start, stop).astype(dtype).data)
        file.write(np.array(cache.tokenizer.start_token, dtype).tobytes())


def write_keys(
    path: Path, tokens: npt.NDArray[Any], cache: TokenCache, spec: RecallSpec, threads: int
) -> npt.NDArray[np.int32]:
    """Sorts runs of positions into a scratch file, and merges one range of their keys at a time.

    Returns the directory.
    """
    size, rows = len(tokens) - 1, len(spec.contexts)
    format, spelling = KeyFormat.of(spec.key_bytes, size), spelling_of(cache.tokenizer.vocabulary)
    buckets, starts = 1 << format.directory_bits, range(0, size, _SORTED_AT_ONCE)
    edges = np.unique(np.linspace(0, buckets, len(starts) + 1).astype(np.int64))
    directory, cuts = np.zeros((rows, buckets + 1), np.int32), []
    drop_faulty_hashing(as_ring(tokens[:256], tokens[-1]), spec, spelling)

    def fill(keys: Integers, start: int) -> None:
        """A thread allocates little, since the allocator would keep that after it has ended."""
        stop = start + keys.shape[1]
        ids = tokens[max(0, start - spec.reach) : stop].astype(np.int32)
        marked = np.where(ids == cache.tokenizer.start_token, ~ids, ids)
        hashes = context_hashes(marked, stop - start, spec, spelling)
        keys[:] = hashes << format.position_bits | np.arange(start, stop)

    with (
        tempfile.TemporaryFile(dir=path.parent) as runs,
        path.open("wb") as file,
        ThreadPoolExecutor(threads) as pool,
    ):
        for start in starts:
            run = np.empty((rows, min(_SORTED_AT_ONCE, size - start)), np.int64)
            firsts = np.arange(0, run.shape[1], _HASHED_AT_ONCE)
            list(pool.map(fill, np.hsplit(run, firsts[1:]), (start + firsts).tolist()))
            for keys, _ in zip(run, pool.map(np.ndarray.sort, run), strict=True):
                cuts.append(runs.tell() + 8 * (keys >> format.bucket_shift).searchsorted(edges))
                runs.write(keys.data)
        read_keys = functools.partial(_read_keys, runs)
        _write_header(file, format.dtype, rows, size)
        for row, counts in enumerate(directory):
            own = np.array(cuts[row::rows]).T.tolist()
            for low, high, begins, ends in zip(edges, edges[1:], own, own[1:], strict=False):
                keys = np.concatenate([*map(read_keys, begins, ends)])
                keys.sort()
                file.write(keys.astype(format.dtype).data)
                in_range = (keys >> format.bucket_shift) - low
                counts[low + 1 : high + 1] = np.bincount(in_range, minlength=high - low)
    return directory.cumsum(1, out=directory)


def _read_keys(file: IO[bytes], start: int, stop: int) -> Integers:
    file.seek(start)
    return np.frombuffer(file.read(stop - start), np.int64)


def _write_header(file: IO[bytes], dtype: np.dtype[Any], *shape: int) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
