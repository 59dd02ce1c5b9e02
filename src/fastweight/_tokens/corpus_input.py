"""The text that a token cache is made from: found first, and read only if it may have changed."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fastweight._errors import FastweightError
from fastweight._progress import Progress
from fastweight._text.corpus_parts import CorpusPart, find_corpus
from fastweight._text.documents import read_source
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import Skipped
from fastweight._text.source import Source
from fastweight._tokens.reading_rules import READING_VERSION
from fastweight._tokens.spool import Spool, Texts, TextsBuilder
from fastweight._tokens.token_cache import VERSION, Manifest
from fastweight._versioned_files import hash_json, read_versioned, write_versioned

_STAMP_FILE = "sources.json"
_STAMP_FORMAT = "fastweight source stamp"


class CorpusInput:
    def __init__(
        self,
        paths: Sequence[str | Path],
        val: Sequence[str | Path],
        options: ReadOptions,
        avoid: Path,
    ) -> None:
        self.skipped: list[Skipped] = []
        self.parts = find_corpus(paths, val, options, self.skipped, avoid)

    def read(self, spool: Spool, progress: Progress) -> tuple[Texts, Texts | None]:
        """The training text, and the validation text if it is not to be held out of that."""
        train, val = TextsBuilder(spool), TextsBuilder(spool)
        for part in self.parts:
            self._read_part(part, val if part.is_validation else train, val, progress)
        return train.finish(), val.finish() if len(val) else None

    def summary(self) -> list[str]:
        return [line for part in self.parts for line in part.summary()]

    def updated(self, summary: list[str]) -> list[str]:
        """An earlier summary of the same files, around which other files may have come or gone."""
        told = "".join(summary)
        counts = (each for part in self.parts for each in part.skip_log.left_out.items())
        if all(f" {count:,} {rule}" in told for rule, count in counts):
            return summary
        return [line for line in summary if line.startswith("Read")] + self.summary()

    def _read_part(
        self, part: CorpusPart, own: TextsBuilder, val: TextsBuilder, progress: Progress
    ) -> None:
        kept, before = part.skip_log.kept, len(own)
        with progress.task(f"Reading the {part.title}", len(part.sources)) as update:
            for done, source in enumerate(part.sources):
                for number, document in enumerate(read_source(source, part.options, part.skip_log)):
                    if number % 1024 == 0:
                        update(done, f"{kept.count:,} documents")
                    (val if document.is_validation else own).add(document.pieces())
            update(len(part.sources), f"{kept.count:,} documents")
        part.close(is_empty=len(own) == before)


def take_stamp(
    parts: list[list[Source]], options: ReadOptions, skipped: list[Skipped]
) -> str | None:
    """Hash the names, sizes and times of the files. Call it before reading them."""
    changes = [source.times[1] for sources in parts for source in sources if source.times]
    if len(changes) < sum(map(len, parts)):
        return None  # Nothing vouches for a pipe.
    # A second write within one tick of the file system's clock would leave the times as they are.
    newest = max(changes, default=0)
    tick = 0.02 if newest % 10**9 else 2.0
    if 0 <= (age := time.time() - newest / 1e9) < tick:
        time.sleep(tick - age)
    how = [READING_VERSION, asdict(options), list(map(asdict, skipped))]
    return hash_json([os.getcwd(), parts, *how])


def is_stamped(folder: Path, manifest: Manifest, stamp: str | None) -> bool:
    """Whether files with this stamp are known to hold the manifest's text."""
    try:
        stored = read_versioned(folder / _STAMP_FILE, _STAMP_FORMAT, VERSION)
    except FastweightError:
        return False
    return stamp is not None and stored.get("stamp") == _bind(stamp, manifest)


def write_stamp(folder: Path, manifest: Manifest, stamp: str | None) -> None:
    if stamp is not None:
        with contextlib.suppress(FastweightError):  # A read-only cache is still a good one.
            write_versioned(
                folder / _STAMP_FILE, _STAMP_FORMAT, VERSION, {"stamp": _bind(stamp, manifest)}
            )


def _bind(stamp: str, manifest: Manifest) -> str:
    return hash_json([stamp, manifest.text_fingerprint, manifest.val_fingerprint])
