"""Encodes text into shards on all cores, and goes on from the shards of an earlier attempt."""

import hashlib
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fastweight._errors import InputError
from fastweight._files import file_sha256
from fastweight._progress import log
from fastweight._save_schedule import SaveSchedule
from fastweight._tokens.segments import SEGMENT_CHARS
from fastweight._tokens.spool import Spool
from fastweight._tokens.token_cache import Shard, id_dtype, write_shard_file
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._versioned_files import read_versioned, write_versioned

SHARD_TOKENS = 1 << 23
BATCH_CHARS = 1 << 18
BATCH_SEGMENTS = 4096
RECEIPT_FORMAT, RECEIPT_VERSION = "fastweight shard receipt", 2

Segment = tuple[bool, str]
"""Whether it opens a document, and its text."""


class _Encoded(NamedTuple):
    ids: npt.NDArray[Any]
    bytes: int
    documents: int
    segments: int


def cut_into_segments(
    spool: Spool,
    spans: Iterable[Iterable[int]],
    tokenizer: Tokenizer,
    opened: MutableSequence[int] | None = None,
) -> Iterator[Segment]:
    """`opened` gets the place in the spool of each document, as it is opened."""
    for start, stop in spans:
        if stop - start <= SEGMENT_CHARS:
            texts: Iterable[str] = tokenizer.split(spool.text(start, stop))
        else:
            texts = tokenizer.segments(spool.pieces(start, stop))
        for number, text in enumerate(texts):
            if number == 0 and opened is not None:
                opened.append(start)
            yield number == 0, text


def write_shards(
    folder: Path,
    stream: str,
    segments: Iterator[Segment],
    tokenizer: Tokenizer,
    max_tokens: int | None,
    advance: Callable[[int], None],
) -> list[Shard]:
    """Write one stream. `advance` is told of the bytes of text as they are done."""
    shards = list(_finished_shards(folder, stream))
    room = None if max_tokens is None else max_tokens - sum(shard.tokens for shard in shards)
    if shards:
        log.info(f"Going on from {sum(shard.tokens for shard in shards):,} {stream} tokens.")
        advance(sum(shard.bytes for shard in shards))
    for _ in itertools.islice(segments, sum(shard.segments for shard in shards)):
        pass
    # A shard that was saved before it was full grows on, so that no kill shows in the result.
    pending: list[_Encoded] = []
    if shards and shards[-1].tokens < SHARD_TOKENS:
        last = shards.pop()
        ids = np.fromfile(folder / last.name, id_dtype(tokenizer))
        pending.append(_Encoded(ids, last.bytes, last.documents, last.segments))
    schedule = SaveSchedule()
    for batch in _encode(_batches(segments), tokenizer, room):
        pending.append(batch)
        is_full = sum(len(part.ids) for part in pending) >= SHARD_TOKENS
        if is_full or schedule.is_due():
            with schedule.saving():
                shard = _write_shard(folder, _shard_name(stream, len(shards)), pending)
            if is_full:
                shards.append(shard)
                pending = []
        advance(batch.bytes)
    if pending:
        shards.append(_write_shard(folder, _shard_name(stream, len(shards)), pending))
    return shards


def _shard_name(stream: str, number: int) -> str:
    return f"{stream}-{number:05}.bin"


def _finished_shards(folder: Path, stream: str) -> Iterator[Shard]:
    for number in itertools.count():
        path = folder / _shard_name(stream, number)
        try:
            receipt = read_versioned(
                path.with_suffix(".json"), RECEIPT_FORMAT, RECEIPT_VERSION, checksum_since=2
            )
            shard = Shard(**receipt["shard"])
            if file_sha256(path) != shard.sha256:
                return
        except (InputError, OSError, KeyError, TypeError):
            return
        yield shard
        if shard.tokens < SHARD_TOKENS:
            return


def _write_shard(folder: Path, name: str, parts: list[_Encoded]) -> Shard:
    data = b"".join(part.ids.data for part in parts)
    shard = Shard(
        name,
        tokens=sum(len(part.ids) for part in parts),
        bytes=sum(part.bytes for part in parts),
        documents=sum(part.documents for part in parts),
        segments=sum(part.segments for part in parts),
        sha256=hashlib.sha256(data).hexdigest(),
    )
    write_shard_file(folder, shard, data)
    write_versioned(
        (folder / name).with_suffix(".json"),
        RECEIPT_FORMAT,
        RECEIPT_VERSION,
        {"shard": asdict(shard)},
    )
    return shard


def _batches(segments: Iterator[Segment]) -> Iterator[list[Segment]]:
    batch, size = [], 0
    for segment in segments:
        batch.append(segment)
        size += len(segment[1])
        if size >= BATCH_CHARS or len(batch) == BATCH_SEGMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(
    batches: Iterator[list[Segment]], tokenizer: Tokenizer, room: int | None
) -> Iterator[_Encoded]:
    """Encode in order, until `room` tokens are out."""
    # The library lets go of the GIL, so with several batches under way Python's share is hidden.
    with ThreadPoolExecutor(2) as pool:
        futures = ((pool.submit(_encode_batch, batch, tokenizer), batch) for batch in batches)
        under_way = list(itertools.islice(futures, 2))
        while under_way and (room is None or room > 0):
            under_way += itertools.islice(futures, 1)
            future, batch = under_way.pop(0)
            encoded = future.result()
            if room is not None:
                if len(encoded.ids) > room:
                    encoded = _encode_batch(batch, tokenizer, room)
                room -= len(encoded.ids)
            yield encoded


def _encode_batch(batch: list[Segment], tokenizer: Tokenizer, limit: int | None = None) -> _Encoded:
    ids = array("I")  # NumPy takes several times as long to convert a list.
    documents = 0
    texts = [text for _, text in batch]
    for (opens, _), part in zip(batch, tokenizer.encode_segments(texts), strict=True):
        if limit is not None and len(ids) >= limit:
            break
        documents += opens
        if opens and tokenizer.start_token is not None:
            ids.append(tokenizer.start_token)
        ids.fromlist(part)
    kept = np.asarray(ids).astype(id_dtype(tokenizer))[:limit]
    return _Encoded(kept, int(tokenizer.byte_lengths[kept].sum()), documents, len(batch))
