"""The index of a run's training tokens, as a folder of memory-mapped arrays."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from fastweight._errors import InputError
from fastweight._files import file_sha256, staged_folder
from fastweight._progress import SILENT, Progress, log
from fastweight._recall.corpus_index import CorpusIndex
from fastweight._recall.index_files import lay_out, write_keys, write_tokens
from fastweight._recall.ngram_index import Integers, NgramIndex
from fastweight._recall.spec import FIRST_SPEC, RecallSpec
from fastweight._tokens.reading_rules import finds_twins
from fastweight._tokens.token_cache import TokenCache
from fastweight._versioned_files import read_versioned, write_versioned

FORMAT, VERSION, MANIFEST = "fastweight corpus index", 3, "index.json"
INDEX_FOLDER = "recall"
"""In the folder of a token cache's shards."""
_ARRAYS = ("keys", "directory", "successors", "sources", "pieces")


def upgrade(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["version"] < 3:  # It knew of no twins.
        return manifest | _described(FIRST_SPEC) | {"families": "source_span"}
    return manifest | {"families": "family_span"}


def _described(spec: RecallSpec) -> dict[str, Any]:
    return {"contexts": [each.to_json() for each in spec.contexts], "key_bytes": spec.key_bytes}


class StoredIndex(CorpusIndex):
    def __init__(self, folder: Path, corpus: str, spec: RecallSpec) -> None:
        """Open and check the index of the token cache whose digest is `corpus`."""
        manifest = upgrade(read_versioned(folder / MANIFEST, FORMAT, VERSION, "Build it again."))
        if manifest["corpus"] != corpus:
            raise InputError(f"{folder} is the index of another corpus.")
        if manifest != manifest | _described(spec):
            raise InputError(f"{folder} was built for other contexts than the model's.")
        paths = [folder / f"{name}.npy" for name in _ARRAYS]
        for path in paths:
            if not path.is_file() or manifest[path.name] != file_sha256(path):
                raise InputError(f"{path} is missing or does not match its checksum.")
        keys, directory, tokens, sources, pieces = (np.asarray(np.load(x, "r")) for x in paths)
        super().__init__(NgramIndex(keys, directory, tokens), spec, sources)
        self.folder, self._corpus = folder.absolute(), corpus
        self.pieces: npt.NDArray[Any] = pieces
        self.families: Integers = pieces[manifest["families"]]
        """For each piece, the positions of its source and of that one's twins."""

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle names the folder. It would otherwise hold the whole corpus."""
        return StoredIndex, (self.folder, self._corpus, self.spec)


def ensure_index(
    cache: TokenCache, spec: RecallSpec, progress: Progress = SILENT, threads: int = 1
) -> StoredIndex:
    index = _open_or_build(cache, spec, progress, threads)
    if (index.pieces["position"] < 0).any():
        part = "an even sample" if finds_twins(cache.reading) else "the first"
        log.info(
            f"The corpus index is full with {part} of the {len(cache.train):,} tokens: "
            f"{index.ngrams.size:,}. The rest are trained on too, but cannot be recalled."
        )
    return index


def _open_or_build(
    cache: TokenCache, spec: RecallSpec, progress: Progress, threads: int
) -> StoredIndex:
    """It follows from the cache alone, so a damaged one is built again to the same bytes."""
    folder = cache.folder / INDEX_FOLDER
    if folder.exists():
        try:
            return StoredIndex(folder, cache.digest, spec)
        except InputError as error:
            log.warning("Building the corpus index again. %s", error)
            shutil.rmtree(folder)
    with progress.task("Indexing", None), staged_folder(folder) as staged:
        pieces, sources, parts = lay_out(cache, spec.most_indexed)
        np.save(staged / "pieces.npy", pieces)
        np.save(staged / "sources.npy", sources)
        write_tokens(staged / "successors.npy", cache, parts, spec)
        tokens = np.load(staged / "successors.npy", "r")
        directory = write_keys(staged / "keys.npy", tokens, cache, spec, threads)
        np.save(staged / "directory.npy", directory)
        del tokens  # Windows cannot move a file that is mapped.
        checksums = {path.name: file_sha256(path) for path in sorted(staged.iterdir())}
        manifest = {"corpus": cache.digest} | _described(spec) | checksums
        write_versioned(staged / MANIFEST, FORMAT, VERSION, manifest)
    if not finds_twins(cache.reading):
        log.info(
            "This token cache is from an earlier release, so a file may recall a copy of itself, "
            "or a near copy. A run in a new --out folder does not have that fault."
        )
    return StoredIndex(folder, cache.digest, spec)
