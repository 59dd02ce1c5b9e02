"""Trains a corpus's tokenizer on a sample that fits the time and the memory, and only once."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tokenizers

from fastweight._allocator import release_freed_memory
from fastweight._errors import InputError
from fastweight._files import PRIVATE_FOLDER, explain_write_errors
from fastweight._progress import log
from fastweight._tokens.spool import Spans, Spool
from fastweight._tokens.tokenizer import Tokenizer, train_tokenizer
from fastweight._versioned_files import read_versioned, write_versioned

SAMPLE_BYTES_PER_TOKEN = 1 << 10
SAMPLE_BYTES_RANGE = (2 << 20, 16 << 20)
TRAINED_FILE = "trained-tokenizer.json"
"""Saves training it again after a kill. It goes once the cache is whole."""
_FORMAT, _VERSION = "fastweight trained tokenizer", 1
# Nearly the pattern that `train_tokenizer` splits by, at a fraction of its cost.
_WORD = re.compile(r" ?[^\W\d]+| ?\d+| ?[^\s\w]+|\s+")


class SampleLimit(NamedTuple):
    text_bytes: int
    word_bytes: int
    """Of the distinct words. The trainer's memory, and most of its time, grow with these."""


def trained_tokenizer(
    folder: Path,
    text_key: str,
    sample: Iterator[str],
    vocab_size: int,
    special_tokens: Sequence[str],
) -> Tokenizer:
    """`text_key` identifies the sample."""
    path, key = folder / TRAINED_FILE, [text_key, vocab_size, *special_tokens]
    saved = {}
    with contextlib.suppress(InputError):
        saved = read_versioned(path, _FORMAT, _VERSION)
    if saved.get("key") != key:
        # Through its text, because the trained object pins pages all over the trainer's memory.
        saved = {"key": key, "json": train_tokenizer(sample, vocab_size, special_tokens).to_json()}
        release_freed_memory()
        with explain_write_errors(folder):
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        write_versioned(path, _FORMAT, _VERSION, saved)
    return Tokenizer(tokenizers.Tokenizer.from_str(saved["json"]))


def tokenizer_sample(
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
