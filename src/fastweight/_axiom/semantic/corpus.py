"""Text as Axiom's trainer sees it: one run of tokens, whose last twentieth is held out."""

import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

from fastweight._axiom.architecture import SPECIAL_TOKENS
from fastweight._axiom.semantic.environment import Environment
from fastweight._axiom.tokenizer import check_vocabulary, engine_tokenizer, parse_tokenizer
from fastweight._errors import InputError
from fastweight._files import explain_write_errors, write_atomic
from fastweight._inference.scoring.spans import reading_special_tokens
from fastweight._order.windows import Ids, Windows
from fastweight._progress import log
from fastweight._text.compression import chunks_of, decompressed
from fastweight._text.credentials import blank_stream
from fastweight._text.decoding import Findings, decode
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import UnreadableError
from fastweight._tokens.tokenizer import Tokenizer, train_tokenizer
from fastweight._train.validation import Validation

_VOCABULARY = 16000
_TRAINING_PERCENT = 95
_SEGMENTS_AT_ONCE = 32


@dataclasses.dataclass(frozen=True)
class Tokens:
    ids: npt.NDArray[np.uint32]

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> Ids:
        return self.ids[start:stop].astype(np.int64)


class DisjointWindows(Windows):
    """Windows of n tokens and n − 1 predictions, the same in each epoch. The last may be short."""

    def __init__(self, stream: Tokens, length: int) -> None:
        super().__init__(stream, min(length, len(stream)) - 1, seed=0)
        self._starts = range(0, len(stream) - 1, length)

    def __len__(self) -> int:
        return len(self._starts)

    def span(self, index: int) -> tuple[int, int]:
        start = self._starts[index]
        return start, min(start + self.size + 1, len(self.stream))

    def target_count(self, index: int) -> int:
        start, stop = self.span(index)
        return stop - start - 1

    def read(self, epoch: int, index: int) -> Ids:
        return self.stream.read(*self.span(index))


@dataclasses.dataclass(frozen=True)
class AxiomCorpus:
    tokenizer: Tokenizer
    windows: DisjointWindows
    validation: Validation
    digest: str
    """Identifies the tokens, and where they are cut."""


def load_corpus(environment: Environment, tokenizer_path: Path) -> AxiomCorpus:
    """Trains and writes the tokenizer if there is none at its path."""
    files, keep_secrets = _find_files(environment.corpus), environment.keep_secrets
    if is_new := not os.path.lexists(tokenizer_path):
        log.info("There is no tokenizer at %s. Training one on the corpus.", tokenizer_path)
        pieces = (x for file in files for x in _read(file, keep_secrets, quiet=True))
        tokenizer = train_tokenizer(pieces, _VOCABULARY, SPECIAL_TOKENS)
    else:
        tokenizer = load_tokenizer(tokenizer_path)
        _check_for_the_engine(tokenizer, tokenizer_path)

    ids = _encode((_read(x, keep_secrets) for x in files), tokenizer, environment.max_tokens)
    split = len(ids) * _TRAINING_PERCENT // 100
    if len(ids) - split < 2:
        raise InputError(
            f"{environment.corpus} gives {len(ids)} tokens, too few to hold out 5% for validation. "
            "Add text, and check AXIOM_MAX_TOKENS."
        )
    if is_new:
        with explain_write_errors(tokenizer_path):
            tokenizer_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(tokenizer_path, engine_tokenizer(tokenizer.to_json()))
    log.info(
        f"Text:   {split:,} tokens to train on and {len(ids) - split:,} to validate on, "
        f"from a vocabulary of {tokenizer.vocab_size:,}"
    )
    held_out = DisjointWindows(Tokens(ids[split:]), environment.window)
    spans = [held_out.span(index) for index in range(len(held_out))]
    return AxiomCorpus(
        tokenizer,
        DisjointWindows(Tokens(ids[:split]), environment.window),
        Validation(held_out.stream, spans, tokenizer.byte_lengths),
        f"{hashlib.sha256(ids.data).hexdigest()}/{environment.window}",
    )


def load_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.load(path, add_start_token=False)
    except InputError as error:
        cure = str(error).replace("leave out --tokenizer", "set AXIOM_BPE to a new path")
        raise InputError(cure) from error


def _check_for_the_engine(tokenizer: Tokenizer, path: Path) -> None:
    content = path.read_bytes()
    check_vocabulary(parse_tokenizer(content, path), tokenizer.vocab_size, path)
    if any(isinstance(merge, list) for merge in json.loads(content)["model"].get("merges", [])):
        log.warning(
            "The Axiom engine cannot read the merges in %s, and would serve an untrained model. "
            "Give it the tokenizer that `fastweight export CHECKPOINT --format axiom` writes.",
            path,
        )


def _find_files(folder: Path) -> list[Path]:
    cure = "Set AXIOM_CORPUS_OUT to a folder of *.txt files."
    try:
        entries = sorted(folder.iterdir(), key=os.fsencode)
    except OSError as error:
        raise InputError(f"Cannot read the corpus {folder}: {error.strerror}. {cure}") from error
    files = [entry for entry in entries if entry.suffix == ".txt"]
    if not files:
        raise InputError(f"The corpus {folder} has no *.txt files. {cure}")
    if others := [entry.name for entry in entries if entry.suffix != ".txt"]:
        log.info("Left out of %s, as not *.txt: %d, such as %s.", folder, len(others), others[0])
    return files


def _read(path: Path, keep_secrets: bool, quiet: bool = False) -> Iterator[str]:
    def tell() -> None:
        if not quiet and not next(count):
            log.info("Blanking the secrets in %s.", path)

    findings, count = Findings(), itertools.count()
    try:
        with path.open("rb") as file:
            chunks = decompressed(chunks_of(file), str(path))
            # Line ends stay as they are, since the engine does not change them either.
            pieces = decode(chunks, ReadOptions(raw=True), findings)
            yield from pieces if keep_secrets else blank_stream(pieces, tell)
        if findings.replaced:
            raise UnreadableError(f"undecodable bytes in line {findings.first_replaced_line}")
    except (OSError, UnreadableError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition(";")[0]
        raise InputError(
            f"Cannot read {path}: {reason}. Make it UTF-8 text, or move it out of the corpus."
        ) from error
    if findings.encoding != "utf-8" and not quiet:
        log.warning("%s is not UTF-8, and was read as %s.", path, findings.encoding)


def _encode(
    texts: Iterator[Iterator[str]], tokenizer: Tokenizer, limit: int
) -> npt.NDArray[np.uint32]:
    segments = (segment for pieces in texts for segment in tokenizer.segments(pieces))
    # Nothing separates the files, so a corpus can mark its documents only by spelling out <eos>.
    encoder = reading_special_tokens(tokenizer)
    parts, count = [np.empty(0, np.uint32)], 0
    while count <= limit and (batch := list(itertools.islice(segments, _SEGMENTS_AT_ONCE))):
        ids = itertools.chain.from_iterable(encoder.encode_segments(batch))
        parts.append(np.fromiter(ids, np.uint32))
        count += len(parts[-1])
    if count > limit:
        log.info(f"Using only the first {limit:,} tokens of the corpus (AXIOM_MAX_TOKENS).")
    return np.concatenate(parts)[:limit]
