"""From paths to a token cache, doing no work that an existing cache has done."""

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from fastweight._errors import FastweightError, InputError
from fastweight._files import explain_write_errors
from fastweight._progress import SILENT, Progress, log
from fastweight._text.corpus_parts import CorpusPart, find_corpus
from fastweight._text.documents import read_source
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import Skipped, tell
from fastweight._text.source import Source
from fastweight._tokens.cache_builder import (
    BUILD_FOLDER,
    TRAINED_FILE,
    UNTIL_WHOLE,
    SpooledCorpus,
    TokenSettings,
    build,
)
from fastweight._tokens.reading_rules import READING_VERSION, is_outdated
from fastweight._tokens.spool import Spool, Texts, TextsBuilder, total_bytes
from fastweight._tokens.token_cache import (
    MANIFEST,
    VERSION,
    Manifest,
    TokenCache,
    manifest_if_whole,
)
from fastweight._versioned_files import hash_json, read_versioned, write_versioned

_STAMP_FILE = "sources.json"
_STAMP_FORMAT = "fastweight source stamp"


class ChangedTextError(InputError):
    """The text is not that of a run which has begun, though its tokenizer would still do."""


class Preparation(contextlib.ExitStack):
    """Try `reuse` first. Failing that, choose a vocabulary for `training_bytes` and `build`."""

    def __init__(
        self,
        paths: Sequence[str | Path],
        folder: Path,
        request: TokenSettings,
        *,
        val: Sequence[str | Path] = (),
        options: ReadOptions = ReadOptions(),  # noqa: B008 (it is frozen)
        progress: Progress = SILENT,
        reading: int = READING_VERSION,
    ) -> None:
        """`reading` is the version of the rules under which a run has begun."""
        super().__init__()
        self._folder, self._request, self._progress = folder, request, progress
        self._reading = reading
        self._input = CorpusInput(paths, val, options, avoid=folder)
        sources = [part.sources for part in self._input.parts]
        self._stamp = _take_stamp(sources, options, self._input.skipped)
        self._old = manifest_if_whole(folder)
        if self._old is None and (folder / MANIFEST).exists():
            log.warning("%s is damaged, and the token cache has to be rebuilt.", folder / MANIFEST)

    def reuse(
        self, *, frozen: bool = False, is_same_request: bool = True, check: bool = False
    ) -> TokenCache | None:
        """The cache in the folder, if up to date. With `frozen`, one that differs is refused.

        Every shard is checked now with `check`, or if the corpus has to be read anyway.
        """
        if (old := self._old) is None:
            return None
        is_unchanged = _is_stamped(self._folder, old, self._stamp)
        cache = _open_if_whole(self._folder, old, check or not is_unchanged)
        changes = _changed_settings(old, self._request)
        if cache and is_unchanged:
            if not changes:
                tell(self._input.updated(old.summary))
                return cache
            if frozen:
                raise _refusal(changes)
        is_older = is_outdated(old.reading) and frozen and is_same_request and not changes
        if cache and is_older and (difference := self._may_be_read_differently(old)):
            log.warning(
                "An earlier fastweight read this run's text, and %s. The run goes on from its "
                "token cache, so a change to the files would go unnoticed.",
                difference,
            )
            return self._commit(old)
        is_only_text, changes = not changes, _changed_text(old, self._corpus) + changes
        if cache and not changes:
            read = self._corpus
            return self._commit(
                dataclasses.replace(old, skipped=read.skipped, summary=read.summary)
            )
        if changes and frozen:
            raise _refusal(changes, ChangedTextError if is_only_text else InputError)
        if changes:
            log.info("Preparing again, because of a change in %s.", " and ".join(changes))
        return None

    def _may_be_read_differently(self, old: Manifest) -> str | None:
        """Why a difference from the cache need not mean that the files have changed."""
        try:
            if not _changed_text(old, self._corpus):
                return None
        except InputError as error:
            return f"this one would refuse the corpus ({str(error).rstrip('.')})"
        written = (self._folder / MANIFEST).stat().st_mtime_ns
        has_changed = all(part.has_surely_changed(written) for part in self._input.parts)
        if has_changed and not old.skipped and not self._input.skipped:
            return None
        return "this one reads the corpus differently"

    @property
    def training_bytes(self) -> int:
        """What copies and twins repeat counts once."""
        size = total_bytes(self._corpus.train_and_val[0])
        return round(size * self._corpus.families.distinct_share)

    @property
    def stored_bytes(self) -> tuple[int, int]:
        """The sizes of the training files and the validation files, known without reading them."""
        sizes = [0, 0]
        for part in self._input.parts:
            for source in part.sources:
                sizes[part.is_validation or source.is_validation] += source.size
        return sizes[0], sizes[1]

    def build(self, default_vocab_size: int, digest: str | None = None) -> TokenCache:
        """The default serves if neither the request nor a cache of the same text has a size.

        `digest` is that of the tokens which a run has begun with. No others replace them.
        """
        old, corpus, request = self._old, self._corpus, self._request
        kept = (
            None
            if old and (_changed_text(old, corpus) or _changed_tokenizer(old, request))
            else old
        )
        before = set(self._folder.glob("*"))
        built = build(self._folder, corpus, request, kept, default_vocab_size, self._progress)
        if digest not in (None, built.digest):
            if (files := self._folder / built.folder) not in before:
                shutil.rmtree(files, ignore_errors=True)
            (self._folder / TRAINED_FILE).unlink(missing_ok=True)
            raise ChangedTextError(
                "This corpus does not give the tokens that the run began with, so they were not "
                "replaced. Give the same files under the same names, and any --tokenizer that the "
                "run had."
            )
        return self._commit(built)

    @functools.cached_property
    def _corpus(self) -> SpooledCorpus:
        spool = self.enter_context(_open_spool(self._folder))
        texts, val_texts = self._input.read(spool, self._progress)
        tell(summary := self._input.summary())
        return SpooledCorpus(spool, texts, val_texts, self._input.skipped, summary, self._reading)

    def _commit(self, manifest: Manifest) -> TokenCache:
        self.close()
        if manifest != self._old:
            manifest.write(self._folder)
        _write_stamp(self._folder, manifest, self._stamp)
        for name in UNTIL_WHOLE:
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
        for other in self._folder.iterdir():
            if BUILD_FOLDER.fullmatch(other.name) and other.name != manifest.folder:
                shutil.rmtree(other, ignore_errors=True)
        return TokenCache(self._folder, manifest)


def _open_if_whole(folder: Path, manifest: Manifest, check: bool) -> TokenCache | None:
    try:
        cache = TokenCache(folder, manifest)
        if check:
            cache.check()
        return cache
    except InputError:
        log.warning("The token cache in %s is damaged, and has to be rebuilt.", folder)
        return None


def _changed_text(old: Manifest, corpus: SpooledCorpus) -> list[str]:
    changes = []
    if corpus.texts.fingerprint != old.text_fingerprint:
        changes.append("the text of the corpus")
    if (corpus.val.fingerprint if corpus.val else None) != old.val_fingerprint:
        changes.append("the validation text")
    return changes


def _changed_tokenizer(old: Manifest, request: TokenSettings) -> list[str]:
    if request.tokenizer is not None:
        return ["the tokenizer"] if request.tokenizer.digest != old.tokenizer_digest else []
    if old.special_tokens not in (None, request.special_tokens):
        return ["the tokenizer's special tokens"]
    if request.vocab_size in (None, old.trained_vocab_size):
        return []
    before = old.trained_vocab_size or "that of a given tokenizer"
    return [f"the vocabulary size ({before}, now {request.vocab_size})"]


def _changed_settings(old: Manifest, request: TokenSettings) -> list[str]:
    changes = _changed_tokenizer(old, request)
    limit = request.max_tokens
    is_idle = old.capped_at is None and (limit or 0) >= sum(shard.tokens for shard in old.train)
    if limit != old.capped_at and not is_idle:
        changes.append(f"--max-tokens ({old.capped_at or 'no limit'}, now {limit or 'no limit'})")
    return changes


def _refusal(changes: list[str], kind: type[InputError] = InputError) -> InputError:
    return kind(
        f"This run has begun training, but there is a change in {' and '.join(changes)}. "
        "Undo the change, give only --out to go on as before, or choose a new --out."
    )


@contextlib.contextmanager
def _open_spool(folder: Path) -> Iterator[Spool]:
    # On the cache's disk, since the system's temporary folder may be memory. It has no name, so
    # neither bad input nor a kill leaves it behind.
    place = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    with explain_write_errors(folder), tempfile.TemporaryFile(dir=place) as file:
        yield Spool(file)


class CorpusInput:
    """The text of a cache: found first, and read only if it may have changed."""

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


def _take_stamp(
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


def _is_stamped(folder: Path, manifest: Manifest, stamp: str | None) -> bool:
    """Whether files with this stamp are known to hold the manifest's text."""
    try:
        stored = read_versioned(folder / _STAMP_FILE, _STAMP_FORMAT, VERSION)
    except FastweightError:
        return False
    return stamp is not None and stored.get("stamp") == _bind(stamp, manifest)


def _write_stamp(folder: Path, manifest: Manifest, stamp: str | None) -> None:
    if stamp is not None:
        with contextlib.suppress(FastweightError):  # A read-only cache is still a good one.
            write_versioned(
                folder / _STAMP_FILE, _STAMP_FORMAT, VERSION, {"stamp": _bind(stamp, manifest)}
            )


def _bind(stamp: str, manifest: Manifest) -> str:
    return hash_json([stamp, manifest.text_fingerprint, manifest.val_fingerprint])
