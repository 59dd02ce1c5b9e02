"""A shortcut for telling that a corpus is unchanged without reading it."""

import contextlib
import os
import time
from dataclasses import asdict
from pathlib import Path

from fastweight._errors import FastweightError
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import Skipped
from fastweight._text.source import Source
from fastweight._tokens.token_cache import READING_VERSION, VERSION, Manifest
from fastweight._versioned_files import hash_json, read_versioned, write_versioned

FILE = "sources.json"
FORMAT = "fastweight source stamp"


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
        stored = read_versioned(folder / FILE, FORMAT, VERSION)
    except FastweightError:
        return False
    return stamp is not None and stored.get("stamp") == _bind(stamp, manifest)


def write_stamp(folder: Path, manifest: Manifest, stamp: str | None) -> None:
    if stamp is not None:
        with contextlib.suppress(FastweightError):  # A read-only cache is still a good one.
            write_versioned(folder / FILE, FORMAT, VERSION, {"stamp": _bind(stamp, manifest)})


def _bind(stamp: str, manifest: Manifest) -> str:
    return hash_json([stamp, manifest.text_fingerprint, manifest.val_fingerprint])
