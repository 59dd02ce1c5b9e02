"""The token cache: a manifest, and a folder with a tokenizer and shards of ids.

Every block of a shard is checked whenever it is read. The manifest's SHA-256 of a shard is the
authority. The CRC-32 of each block, in a file beside it, only saves reading the whole shard, so
that file may be missing or damaged itself.
"""

import bisect
import contextlib
import functools
import hashlib
import itertools
import re
import weakref
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from fastweight._errors import DamagedFileError, FastweightError
from fastweight._files import file_sha256, write_atomic
from fastweight._progress import log
from fastweight._text.skip_log import Skipped
from fastweight._text.wording import for_the_shell
from fastweight._tokens.tokenizer import Tokenizer, load_if_whole
from fastweight._versioned_files import hash_json, read_versioned, write_versioned

BLOCK_BYTES = 4096
_CHECKSUMS = ".crc"
MANIFEST = "cache.json"
TOKENIZER = "tokenizer.json"
SOURCES, FAMILIES = "train-sources.bin", "train-families.bin"
FORMAT = "fastweight token cache"
VERSION, SHARD_VERSION = 5, 1
NOTABLE_OVERLAP = 0.1
_CHECKED_AT_ONCE = 1 << 18
MAX_OPEN_SHARDS = 64  # macOS allows 256 open files.


@dataclass(frozen=True)
class Shard:
    """A file of little-endian ids with no header."""

    name: str
    tokens: int
    bytes: int
    documents: int
    segments: int
    sha256: str


def write_shard_file(folder: Path, shard: Shard, data: bytes) -> None:
    path = folder / shard.name
    write_atomic(path.with_suffix(_CHECKSUMS), _checksum_table(shard, data).tobytes())
    write_atomic(path, data)


def _block_checksums(shard: Shard, data: bytes) -> list[int]:
    seed = zlib.crc32(ascii(shard.sha256).encode())  # So that another shard's table cannot pass.
    view, starts = memoryview(data), range(0, len(data), BLOCK_BYTES)
    return [zlib.crc32(view[start : start + BLOCK_BYTES], seed) for start in starts]


def _checksum_table(shard: Shard, data: bytes) -> npt.NDArray[np.uint32]:
    return np.array(_block_checksums(shard, data), "<u4")


class ShardReader:
    """It does not map the file: mapped pages count as memory, and kill a reader if they vanish."""

    def __init__(self, folder: Path, shard: Shard) -> None:
        self.path, self._shard = folder / shard.name, shard
        self._checksums: npt.NDArray[np.uint32] | None = None

    def read(self, file: "OpenFile", start: int, stop: int) -> bytes | None:
        """Some of its bytes, or None if the shard is damaged."""
        if self._checksums is None:
            self._checksums = self._read_table()
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        offset = first * BLOCK_BYTES
        data = file.read(offset, last * BLOCK_BYTES - offset)
        expected = self._checksums[first:last].tolist()
        if offset + len(data) < stop or _block_checksums(self._shard, data) != expected:
            whole, offset = file.read(0, -1), 0
            if hashlib.sha256(whole).hexdigest() != self._shard.sha256:
                return None
            data, self._checksums = whole, _checksum_table(self._shard, whole)
        return data[start - offset : stop - offset]

    def mend_table(self) -> None:
        """Store the checksums that a read has had to work out, so that none has to again."""
        if self._checksums is not None and not np.array_equal(self._checksums, self._read_table()):
            with contextlib.suppress(FastweightError):  # A read-only cache is still a good one.
                write_atomic(self.path.with_suffix(_CHECKSUMS), self._checksums.tobytes())

    def _read_table(self) -> npt.NDArray[np.uint32]:
        try:
            return np.fromfile(self.path.with_suffix(_CHECKSUMS), "<u4")
        except OSError:
            return np.empty(0, "<u4")


class OpenFile:
    """Closes when it is dropped, as from a cache of open files."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


class DamagedCacheError(DamagedFileError):
    """The corpus could mend it."""


@dataclass(frozen=True)
class Manifest:
    """Written last, so a cache that has one is whole."""

    folder: str
    documents: int
    bytes: int
    skipped: list[Skipped]
    text_fingerprint: str
    val_fingerprint: str | None
    """None if the validation text was held out from the corpus."""
    tokenizer_digest: str
    trained_vocab_size: int | None
    """As asked for. This and the special tokens are None for a tokenizer that was given."""
    special_tokens: list[str] | None
    capped_at: int | None
    """The limit on training tokens, if it was reached."""
    train: list[Shard]
    val: list[Shard]
    sources_sha256: str | None
    """Of the file SOURCES. None if it is not known which documents share a file."""
    families_sha256: str | None
    """Likewise of FAMILIES, which tells twins."""
    distinct_share: float
    """Of the text, if what copies and twins repeat counts once."""
    reading: int
    """The READING_VERSION that it was made under."""
    summary: list[str]
    """What was read and what was left out, in words."""
    val_overlap: float | None
    """The share of the validation text that the training text has too, if that is known."""

    @property
    def digest(self) -> str:
        """Identifies the exact streams of ids."""
        streams = [[shard.sha256 for shard in shards] for shards in (self.train, self.val)]
        return hash_json([self.tokenizer_digest, streams])

    def write(self, folder: Path) -> None:
        write_versioned(folder / MANIFEST, FORMAT, VERSION, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        cure = f"Delete it, and give the corpus again: {_way_to_rebuild(folder)}"
        content = read_versioned(path, FORMAT, VERSION, cure, checksum_since=4)
        try:
            content = upgrade(content)
            for key, kind in (("skipped", Skipped), ("train", Shard), ("val", Shard)):
                content[key] = [kind(**entry) for entry in content[key]]
            return cls(**content)
        except (KeyError, TypeError) as error:
            raise DamagedFileError(f"{path} is damaged. {cure}") from error


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """The fields of a manifest, as this release would have stored them."""
    lacking: Any = {"sources_sha256": None, "reading": 1, "summary": [], "val_overlap": None}
    lacking |= {"families_sha256": None, "distinct_share": 1.0}
    fields = lacking | content
    del fields["format"], fields["version"]
    if fields["reading"] < 3:  # Its summary may quote a secret.
        fields["summary"] = [re.sub(r": ['\"].*", "", line) for line in fields["summary"]]
    return fields


def id_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


def manifest_if_whole(folder: Path) -> Manifest | None:
    try:
        return Manifest.read(folder)
    except DamagedFileError:
        return None


class TokenStream:
    """The ids of `[start] document [start] document ...`."""

    def __init__(self, folder: Path, shards: list[Shard], dtype: np.dtype[Any]) -> None:
        self.bytes = sum(shard.bytes for shard in shards)
        self.documents = sum(shard.documents for shard in shards)
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]
        self._dtype = dtype
        self._shards = readers = [ShardReader(folder.absolute(), shard) for shard in shards]
        for reader, shard in zip(readers, shards, strict=True):
            if not (path := reader.path).is_file():
                raise _damaged(path, "is missing")
            if (size := path.stat().st_size) != (expected := shard.tokens * dtype.itemsize):
                raise _damaged(path, f"has {size:,} bytes instead of {expected:,}")
        self._open = functools.lru_cache(MAX_OPEN_SHARDS)(OpenFile)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> npt.NDArray[np.int64]:
        """A copy of the ids from `start` up to `stop`, or up to the end if that comes first."""
        if start < 0:
            raise IndexError(f"Cannot read from token {start}.")
        stop = min(stop, len(self))
        ids = np.empty(max(stop - start, 0), dtype=np.int64)
        index = bisect.bisect_right(self._starts, start) - 1
        done = 0
        while done < len(ids):
            offset, end = self._starts[index : index + 2]
            part = self._read_shard(index, start + done - offset, min(stop, end) - offset)
            ids[done : done + len(part)] = part
            done += len(part)
            index += 1
        return ids

    def check(self) -> None:
        """Read it all, which raises DamagedCacheError if any is damaged. Hold the run's lock."""
        for start in range(0, len(self), _CHECKED_AT_ONCE):
            self.read(start, start + _CHECKED_AT_ONCE)
        for reader in self._shards:
            reader.mend_table()

    def _read_shard(self, index: int, start: int, stop: int) -> npt.NDArray[Any]:
        reader, size = self._shards[index], self._dtype.itemsize
        try:
            data = reader.read(self._open(reader.path), start * size, stop * size)
        except OSError as error:
            raise _damaged(reader.path, f"cannot be read ({error.strerror})") from error
        if data is None:
            raise _damaged(reader.path, "does not match its checksum")
        return np.frombuffer(data, self._dtype)


class TokenCache:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = files = folder / manifest.folder
        if (tokenizer := load_if_whole(files / TOKENIZER, manifest.tokenizer_digest)) is None:
            raise _damaged(files / TOKENIZER, "is missing or was changed")
        self.tokenizer = tokenizer
        self.train = TokenStream(files, manifest.train, id_dtype(self.tokenizer))
        self.val = TokenStream(files, manifest.val, id_dtype(self.tokenizer))
        self.is_val_held_out = manifest.val_fingerprint is None
        self.has_sources = manifest.sources_sha256 is not None
        self.has_families = manifest.families_sha256 is not None
        checksums = {SOURCES: manifest.sources_sha256, FAMILIES: manifest.families_sha256}
        for name, checksum in checksums.items():
            path = files / name
            if checksum and not (path.is_file() and file_sha256(path) == checksum):
                raise _damaged(path, "is missing or was changed")
        self.documents = manifest.documents
        self.bytes = manifest.bytes
        """Of all the text read, as UTF-8, even if a limit on tokens left some of it unused."""
        self.distinct_share, self.capped_at = manifest.distinct_share, manifest.capped_at
        self.tokens = len(self.train) + len(self.val)
        self.skipped, self.summary = manifest.skipped, manifest.summary
        self.reading, self.val_overlap = manifest.reading, manifest.val_overlap
        self.fingerprint = hash_json([manifest.text_fingerprint, manifest.val_fingerprint])
        """Identifies the decoded documents, whatever their names, order or storage."""
        self.digest = manifest.digest

    def check(self) -> None:
        self.train.check()
        self.val.check()

    def warn_of_overlap(self) -> None:
        if self.val_overlap is not None and self.val_overlap >= NOTABLE_OVERLAP:
            cure = "give other text as --val" if self.is_val_held_out else "take it out of one"
            log.warning(
                f"About {self.val_overlap:.0%} of the validation text also occurs in the training "
                f"text, so the validation loss will flatter the model. For a fair one, {cure}."
            )

    def training_sources(self) -> npt.NDArray[np.uint64]:
        """For each document of `train`, the `content_key` of the file or record that it is from."""
        if self.has_sources:
            return np.fromfile(self.folder / SOURCES, "<u8")
        return np.arange(self.train.documents, dtype=np.uint64)  # Each is then its own source.

    def training_families(self) -> npt.NDArray[np.uint64]:
        """Likewise, that of the largest among the source and its twins."""
        if self.has_families:
            return np.fromfile(self.folder / FAMILIES, "<u8")
        return self.training_sources()

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        folder = Path(folder)
        if not (folder / MANIFEST).exists():
            raise DamagedCacheError(
                f"{folder} holds no finished token cache. "
                f"Give the corpus to make it: {_way_to_rebuild(folder)}"
            )
        return cls(folder, Manifest.read(folder))


def _way_to_rebuild(folder: Path) -> str:
    return f"fastweight prepare CORPUS --out {for_the_shell(folder.parent)}"


def _damaged(path: Path, problem: str) -> DamagedCacheError:
    return DamagedCacheError(
        f"The token cache is damaged: {path} {problem}. Give the corpus again to rebuild it: "
        + _way_to_rebuild(path.parents[1])
    )
