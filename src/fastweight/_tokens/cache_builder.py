"""Turns decoded text into the files of a token cache: split, tokenizer, shards."""

import contextlib
import functools
import hashlib
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from fastweight._allocator import release_freed_memory
from fastweight._errors import InputError
from fastweight._files import PRIVATE_FOLDER, explain_write_errors, file_sha256, write_atomic
from fastweight._progress import Progress, log
from fastweight._text.skip_log import Skipped
from fastweight._text.wording import counted
from fastweight._tokens.reading_rules import finds_twins
from fastweight._tokens.shards import cut_into_segments, write_shards
from fastweight._tokens.split import in_validation, split, validation_overlap
from fastweight._tokens.spool import Spans, Spool, Texts, total_bytes
from fastweight._tokens.token_cache import FAMILIES, SHARD_VERSION, SOURCES, TOKENIZER, Manifest
from fastweight._tokens.token_limit import PROBE_BYTES, Allowance, training_spans
from fastweight._tokens.tokenizer import Tokenizer, find_tokenizer, train_tokenizer
from fastweight._tokens.twins import Families, exact_copies, find_families
from fastweight._versioned_files import hash_json, read_versioned, write_versioned

MIN_CORPUS_BYTES = 100
BUILD_FOLDER = re.compile(r"tokens-[0-9a-f]{16}")

SAMPLE_BYTES_PER_TOKEN = 1 << 10
SAMPLE_BYTES_RANGE = (2 << 20, 16 << 20)
UNTIL_WHOLE = TRAINED_FILE, LIMIT_FILE = "trained-tokenizer.json", "token-limit.json"
"""They let a build go on after a kill, and go once the cache is whole."""
_REMEMBERED_FORMAT, _REMEMBERED_VERSION = "fastweight trained tokenizer", 1
# Nearly the pattern that `train_tokenizer` splits by, at a fraction of its cost.
_WORD = re.compile(r" ?[^\W\d]+| ?\d+| ?[^\s\w]+|\s+")


class SampleLimit(NamedTuple):
    text_bytes: int
    word_bytes: int
    """Of the distinct words. The trainer's memory, and most of its time, grow with these."""


@dataclass(frozen=True)
class TokenSettings:
    """What decides the tokens, besides the text."""

    tokenizer: Tokenizer | None
    vocab_size: int | None
    """None accepts whatever tokenizer a cache of the same text has."""
    special_tokens: list[str]
    max_tokens: int | None
    sample_limit: SampleLimit | None = None
    spare_tokenizers: Sequence[Path] = ()
    """Where a run that has begun may have its tokenizer, which it then must not train anew."""
    allowance: Allowance | None = None

    def __post_init__(self) -> None:
        if (limit := self.max_tokens) is not None and limit < 2:
            raise InputError(f"--max-tokens {limit} leaves nothing to learn. Give at least 2.")


@dataclass(frozen=True)
class SpooledCorpus:
    spool: Spool
    texts: Texts
    val: Texts | None
    skipped: list[Skipped]
    summary: list[str]
    reading: int

    @functools.cached_property
    def families(self) -> Families:
        if not finds_twins(self.reading):
            return exact_copies(self.texts.keys)
        return find_families(self.spool, self.texts.spans, self.texts.keys)

    @functools.cached_property
    def train_and_val(self) -> tuple[Spans, Spans]:
        if (size := total_bytes(self.texts.spans)) < MIN_CORPUS_BYTES:
            raise InputError(
                f"The corpus is too small: {size} bytes of text, and training needs at least "
                f"{MIN_CORPUS_BYTES}. Give more text."
            )
        if self.val is None:
            train, val = split(self.spool, self.texts, self.families.heads, self.reading)
        else:
            shared = in_validation(self.spool, self.texts, self.val, self.reading)
            train, val = self.texts.spans[~shared], self.val.spans
            if shared.any():
                documents = counted(int(shared.sum()), "document")
                log.info(
                    "Not training on %s that the validation text has too, or nearly.", documents
                )
        if not len(train):
            raise InputError(
                "Nothing is left to train on: all the text is also validation text. "
                "Give more text, another --val, or none."
            )
        return train, val


def build(
    folder: Path,
    corpus: SpooledCorpus,
    request: TokenSettings,
    kept: Manifest | None,
    default_vocab_size: int,
    progress: Progress,
) -> Manifest:
    """Write a new cache's files beside the old one's. `kept` has a tokenizer that still serves."""
    spool, (train, val) = corpus.spool, corpus.train_and_val
    order = hashlib.sha256(corpus.texts.keys.data)
    order.update(corpus.val.keys.data if corpus.val else b"")
    tokenizer, vocab_size = request.tokenizer, None
    if tokenizer is None:
        vocab_size = kept.trained_vocab_size if kept else request.vocab_size or default_vocab_size
        paths = [folder / kept.folder / TOKENIZER] if kept else []
        digest = kept.tokenizer_digest if kept else None
        tokenizer = find_tokenizer([*paths, *request.spare_tokenizers], digest)
    if tokenizer is None:
        vocab_size, most = vocab_size or default_vocab_size, request.sample_limit
        key = hash_json([order.hexdigest(), len(corpus.texts.keys), corpus.reading, most])
        with progress.task("Training the tokenizer", None):
            sample = _tokenizer_sample(spool, train, vocab_size, most)
            tokenizer = _trained_tokenizer(folder, key, sample, vocab_size, request.special_tokens)

    if tokenizer.round_trips:  # If it is to be refused, then before anything is written.
        probe = spool.sample(train, PROBE_BYTES)
        tokenizer.encode_segments([segment for text in probe for segment in tokenizer.split(text)])

    documents, limit = (order.hexdigest(), len(corpus.texts.keys)), request.max_tokens
    if limit is not None and request.allowance is not None:
        choice = [*documents, tokenizer.digest, request.allowance.seconds]
        choose = functools.partial(request.allowance.raised, limit, spool, train, tokenizer)
        limit = _remembered(folder / LIMIT_FILE, choice, choose)
    # The name stands for all that decides the shards, so any found under it can be trusted.
    name = hash_json([SHARD_VERSION, *documents, tokenizer.digest, limit, corpus.reading])
    files = folder / f"tokens-{name[:16]}"
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    files.mkdir(exist_ok=True)
    tokenizer.save(files / TOKENIZER)

    spans, size = training_spans(spool, train, tokenizer, limit)
    total, done = size + total_bytes(val), 0
    if tokenizer.round_trips:
        tokenizer.round_trips.start_counting()
    with progress.task("Tokenizing", total) as update:

        def advance(size: int) -> None:
            nonlocal done
            done += size
            update(min(done, total), f"{done / 1e6:,.1f} MB")

        opened = array("q")
        segments = cut_into_segments(spool, spans, tokenizer, opened)
        train_shards = write_shards(files, "train", segments, tokenizer, limit, advance)
        segments = cut_into_segments(spool, map(np.ndarray.tolist, val), tokenizer)
        val_shards = write_shards(files, "val", segments, tokenizer, None, advance)

    if tokenizer.round_trips and (losses := tokenizer.round_trips.describe_losses()):
        log.warning("%s", losses)

    del opened[sum(shard.documents for shard in train_shards) :]
    keys = corpus.texts.keys.astype("<u8")
    sources = corpus.texts.spans[:, 0].searchsorted(opened, side="right") - 1
    write_atomic(files / SOURCES, keys[sources].tobytes())
    write_atomic(files / FAMILIES, keys[corpus.families.heads[sources]].tobytes())

    read = [corpus.texts, corpus.val] if corpus.val else [corpus.texts]
    return Manifest(
        folder=files.name,
        documents=sum(len(texts.keys) for texts in read),
        bytes=sum(total_bytes(texts.spans) for texts in read),
        skipped=corpus.skipped,
        text_fingerprint=corpus.texts.fingerprint,
        val_fingerprint=corpus.val.fingerprint if corpus.val else None,
        tokenizer_digest=tokenizer.digest,
        trained_vocab_size=vocab_size,
        special_tokens=request.special_tokens if vocab_size else None,
        capped_at=limit if limit == sum(shard.tokens for shard in train_shards) else None,
        train=train_shards,
        val=val_shards,
        sources_sha256=file_sha256(files / SOURCES),
        families_sha256=file_sha256(files / FAMILIES),
        distinct_share=corpus.families.distinct_share,
        reading=corpus.reading,
        summary=corpus.summary,
        val_overlap=round(validation_overlap(spool, train, val), 4),
    )


def _trained_tokenizer(
    folder: Path,
    text_key: str,
    sample: Iterator[str],
    vocab_size: int,
    special_tokens: Sequence[str],
) -> Tokenizer:
    """`text_key` identifies the sample."""

    def train() -> str:
        # Through its text, because the trained object pins pages all over the trainer's memory.
        text = train_tokenizer(sample, vocab_size, special_tokens).to_json()
        release_freed_memory()
        return text

    text = _remembered(folder / TRAINED_FILE, [text_key, vocab_size, *special_tokens], train)
    return Tokenizer(tokenizers.Tokenizer.from_str(text))


def _remembered(path: Path, key: list[object], make: Callable[[], Any]) -> Any:
    """What an earlier attempt made for the same key, if there was one."""
    with contextlib.suppress(InputError):
        saved = read_versioned(path, _REMEMBERED_FORMAT, _REMEMBERED_VERSION)
        if saved.get("key") == key:
            return saved["json"]
    made = make()
    with explain_write_errors(path.parent):
        path.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    write_versioned(path, _REMEMBERED_FORMAT, _REMEMBERED_VERSION, {"key": key, "json": made})
    return made


def _tokenizer_sample(
    spool: Spool, train: Spans, vocab_size: int, limit: SampleLimit | None
) -> Iterator[str]:
    least, most = SAMPLE_BYTES_RANGE
    sample = spool.sample(train, min(max(vocab_size * SAMPLE_BYTES_PER_TOKEN, least), most))
    return sample if limit is None else _within(limit, sample)


def _within(limit: SampleLimit, sample: Iterator[str]) -> Iterator[str]:
    seen: set[str] = set()
    text_bytes = word_bytes = 0
    for text in sample:
        if text_bytes >= limit.text_bytes or word_bytes >= limit.word_bytes:
            log.info(
                f"Training the tokenizer on only {text_bytes:,} bytes of text, to keep to --time "
                "or --memory-budget. `fastweight prepare` has no such limit."
            )
            return
        new = set(_WORD.findall(text)) - seen
        seen |= new
        text_bytes += len(text.encode())
        word_bytes += len("".join(new).encode())
        yield text
