"""Small corpora, and ways to read them back."""

import random
import sys

import numpy as np

from fastweight._text.documents import ReadOptions, read_documents

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd  # noqa: F401 (tests import it from here)

WORDS = "the of a fast weight learns while it reads café naïve state token window 42 x_y".split()  # noqa: SIM905


def prose(seed, lines=5):
    rng = random.Random(seed)
    return "".join(" ".join(rng.choices(WORDS, k=9)) + ".\n" for _ in range(lines))


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read(*paths, **options):
    """The text of each document, and what was skipped."""
    skipped = []
    documents = read_documents(paths, ReadOptions(**options), skipped)
    return ["".join(document.pieces()) for document in documents], skipped


def stream_texts(cache, stream):
    ids = stream.read(0, len(stream))
    assert ids[0] == cache.tokenizer.start_token
    parts = np.split(ids, np.flatnonzero(ids == cache.tokenizer.start_token)[1:])
    return [cache.tokenizer.decode(part) for part in parts]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
