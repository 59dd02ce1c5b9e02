"""From paths to a token cache, doing no work that an existing cache has done."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fastweight._errors import InputError
from fastweight._files import explain_write_errors
from fastweight._progress import SILENT, Progress, log
from fastweight._text.documents import ReadOptions, Skipped, read_source
from fastweight._text.skip_log import SkipLog
from fastweight._text.walk import Source, find_sources
from fastweight._tokens.cache_builder import BUILD_FOLDER, SpooledCorpus, TokenSettings, build
from fastweight._tokens.spool import Spool, Texts
from fastweight._tokens.stamp import is_stamped, take_stamp, write_stamp
from fastweight._tokens.token_cache import MANIFEST, Manifest, TokenCache
from fastweight._tokens.tokenizer import DEFAULT_SPECIAL_TOKENS, Tokenizer


def prepare(
    paths: Sequence[str | Path],
    folder: Path,
    *,
    val: Sequence[str | Path] = (),
    options: ReadOptions = ReadOptions(),  # noqa: B008 (it is frozen)
    tokenizer: str | Path | Tokenizer | None = None,
    vocab_size: int | Callable[[int], int] = 1024,
    special_tokens: Sequence[str] = DEFAULT_SPECIAL_TOKENS,
    max_tokens: int | None = None,
    frozen: bool = False,
    progress: Progress = SILENT,
) -> TokenCache:
    """Return the token cache in `folder`, building it first unless it is up to date.

    A callable `vocab_size` takes the bytes of training text, and accepts whatever tokenizer a
    cache of the same text has. With `frozen`, a cache that differs is an error, not rebuilt.
    """
    if max_tokens is not None and max_tokens < 2:
        raise InputError(f"--max-tokens {max_tokens} leaves nothing to learn. Give at least 2.")
    if isinstance(tokenizer, str | Path):
        tokenizer = Tokenizer.load(tokenizer)
    request = TokenSettings(tokenizer, vocab_size, list(special_tokens), max_tokens)
    skipped: list[Skipped] = []
    skip_log, val_skip_log = SkipLog(skipped, options.strict), SkipLog(skipped, options.strict)
    sources = find_sources(paths, options, skip_log, avoid=folder)
    val_options = dataclasses.replace(options, include=(), exclude=())
    val_sources = find_sources(val, val_options, val_skip_log, avoid=folder)
    stamp = take_stamp(sources, val_sources, options, skipped)

    old = Manifest.read(folder) if (folder / MANIFEST).exists() else None
    cache = _open_if_whole(folder, old) if old else None
    if old and cache and is_stamped(folder, old, stamp):
        if not (changes := _changed_settings(old, request)):
            skip_log.tell_left_out()
            val_skip_log.tell_left_out()
            return cache
        if frozen:
            raise _refusal(changes)

    with _open_spool(folder) as spool:
        texts = _read(spool, "corpus", sources, options, skip_log, progress)
        val_texts = None
        if val:
            val_texts = _read(
                spool, "validation text", val_sources, options, val_skip_log, progress
            )
        corpus = SpooledCorpus(spool, texts, val_texts, skipped)
        if old is None:
            manifest = build(folder, corpus, request, None, progress)
        elif (
            not (changes := _changed_text(old, corpus) + _changed_settings(old, request)) and cache
        ):
            manifest = dataclasses.replace(old, skipped=skipped)
        elif changes and frozen:
            raise _refusal(changes)
        else:
            if changes:
                log.info("Preparing again, because of a change in %s.", " and ".join(changes))
            same = not _changed_text(old, corpus) and not _changed_tokenizer(old, request)
            manifest = build(folder, corpus, request, old if same else None, progress)

    if manifest != old:
        manifest.write(folder)
    write_stamp(folder, manifest, stamp)
    for other in folder.iterdir():
        if BUILD_FOLDER.fullmatch(other.name) and other.name != manifest.folder:
            shutil.rmtree(other, ignore_errors=True)
    return TokenCache(folder, manifest)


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
    if callable(request.vocab_size) or request.vocab_size == old.trained_vocab_size:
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


def _refusal(changes: list[str]) -> InputError:
    return InputError(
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


def _read(
    spool: Spool,
    title: str,
    sources: list[Source],
    options: ReadOptions,
    skip_log: SkipLog,
    progress: Progress,
) -> Texts:
    with progress.task(f"Reading the {title}", len(sources)) as update:

        def documents() -> Iterator[Iterator[str]]:
            for done, source in enumerate(sources):
                for number, document in enumerate(read_source(source, options, skip_log)):
                    if number % 1024 == 0:
                        update(done, f"{skip_log.kept.count:,} documents")
                    yield document.pieces()

        texts = spool.add(documents())
        update(len(sources), f"{len(texts.keys):,} documents")
    skip_log.close()
    if not len(texts.keys):
        left_out = f" (left out: {skip_log.describe_left_out()})" if skip_log.left_out else ""
        raise InputError(f"The {title} is empty{left_out}. Give files or folders that hold text.")
    return texts
