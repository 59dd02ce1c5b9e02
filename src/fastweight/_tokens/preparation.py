"""From paths to a token cache, doing no work that an existing cache has done."""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from fastweight._errors import InputError
from fastweight._files import explain_write_errors
from fastweight._progress import SILENT, Progress, log
from fastweight._text.documents import ReadOptions, Skipped, read_source
from fastweight._text.skip_log import SkipLog
from fastweight._text.walk import Source, find_sources
from fastweight._tokens.cache_builder import BUILD_FOLDER, SpooledCorpus, TokenSettings, build
from fastweight._tokens.spool import Spool, Texts, total_bytes
from fastweight._tokens.stamp import is_stamped, take_stamp, write_stamp
from fastweight._tokens.token_cache import MANIFEST, Manifest, TokenCache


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
    ) -> None:
        super().__init__()
        self._folder, self._request, self._progress = folder, request, progress
        self._skipped: list[Skipped] = []
        self._text = _Input.find("corpus", paths, options, self._skipped, folder)
        val_options = dataclasses.replace(options, include=(), exclude=())
        self._val = _Input.find("validation text", val, val_options, self._skipped, folder)
        self._has_val = bool(val)
        self._stamp = take_stamp(self._text.sources, self._val.sources, options, self._skipped)
        self._old = Manifest.read(folder) if (folder / MANIFEST).exists() else None

    def reuse(self, *, frozen: bool = False) -> TokenCache | None:
        """The cache in the folder, if up to date. With `frozen`, one that differs is refused."""
        if (old := self._old) is None:
            return None
        cache, changes = _open_if_whole(self._folder, old), _changed_settings(old, self._request)
        if cache and is_stamped(self._folder, old, self._stamp):
            if not changes:
                self._text.skip_log.tell_left_out()
                self._val.skip_log.tell_left_out()
                return cache
            if frozen:
                raise _refusal(changes)
        is_only_text, changes = not changes, _changed_text(old, self._corpus) + changes
        if cache and not changes:
            return self._commit(dataclasses.replace(old, skipped=self._skipped))
        if changes and frozen:
            raise _refusal(changes, ChangedTextError if is_only_text else InputError)
        if changes:
            log.info("Preparing again, because of a change in %s.", " and ".join(changes))
        return None

    @property
    def training_bytes(self) -> int:
        return total_bytes(self._corpus.train_and_val[0])

    def build(self, default_vocab_size: int) -> TokenCache:
        """The default serves if neither the request nor a cache of the same text has a size."""
        old, corpus, request = self._old, self._corpus, self._request
        kept = (
            None
            if old and (_changed_text(old, corpus) or _changed_tokenizer(old, request))
            else old
        )
        return self._commit(
            build(self._folder, corpus, request, kept, default_vocab_size, self._progress)
        )

    @functools.cached_property
    def _corpus(self) -> SpooledCorpus:
        spool = self.enter_context(_open_spool(self._folder))
        texts = self._text.read(spool, self._progress)
        val_texts = self._val.read(spool, self._progress) if self._has_val else None
        return SpooledCorpus(spool, texts, val_texts, self._skipped)

    def _commit(self, manifest: Manifest) -> TokenCache:
        self.close()
        if manifest != self._old:
            manifest.write(self._folder)
        write_stamp(self._folder, manifest, self._stamp)
        for other in self._folder.iterdir():
            if BUILD_FOLDER.fullmatch(other.name) and other.name != manifest.folder:
                shutil.rmtree(other, ignore_errors=True)
        return TokenCache(self._folder, manifest)


def _open_if_whole(folder: Path, manifest: Manifest) -> TokenCache | None:
    try:
        return TokenCache(folder, manifest)
    except InputError:
        log.warning("The token cache in %s is damaged, and has to be rebuilt.", folder)
        return None


def _changed_text(old: Manifest, corpus: SpooledCorpus) -> list[str]:
    changes = []
    if corpus.texts.fingerprint != old.text_fingerprint:
        changes.append("the text of the corpus")
    if (corpus.val.fingerprint if corpus.val else None) != old.val_fingerprint:
        changes.append("the validation text (--val)")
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


@dataclasses.dataclass(frozen=True)
class _Input:
    """The corpus or the validation text, found but not yet read."""

    title: str
    sources: list[Source]
    options: ReadOptions
    skip_log: SkipLog

    @classmethod
    def find(
        cls,
        title: str,
        paths: Sequence[str | Path],
        options: ReadOptions,
        skipped: list[Skipped],
        avoid: Path,
    ) -> Self:
        skip_log = SkipLog(skipped, options.strict)
        return cls(title, find_sources(paths, options, skip_log, avoid=avoid), options, skip_log)

    def read(self, spool: Spool, progress: Progress) -> Texts:
        skip_log = self.skip_log
        with progress.task(f"Reading the {self.title}", len(self.sources)) as update:

            def documents() -> Iterator[Iterator[str]]:
                for done, source in enumerate(self.sources):
                    for number, document in enumerate(read_source(source, self.options, skip_log)):
                        if number % 1024 == 0:
                            update(done, f"{skip_log.kept.count:,} documents")
                        yield document.pieces()

            texts = spool.add(documents())
            update(len(self.sources), f"{len(texts.keys):,} documents")
        skip_log.close()
        if not len(texts.keys):
            left_out = f" (left out: {skip_log.describe_left_out()})" if skip_log.left_out else ""
            raise InputError(
                f"The {self.title} is empty{left_out}. Give files or folders that hold text."
            )
        return texts
