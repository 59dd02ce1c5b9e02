"""Text to token ids and back, exactly, on the `tokenizers` library."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from fastweight._config import HUB_NAME
from fastweight._errors import InputError
from fastweight._files import write_atomic
from fastweight._progress import log
from fastweight._tokens.round_trip import RoundTrips
from fastweight._tokens.segments import GPT2_BOUNDARY, SEGMENT_CHARS, WORD_BOUNDARY, by_line, cut_at
from fastweight._versioned_files import hash_json

END_OF_TEXT = "<|endoftext|>"
DEFAULT_SPECIAL_TOKENS = (END_OF_TEXT,)
# In order of preference. The choice follows from the file alone, so it survives saving.
START_TOKEN_NAMES = (
    *(END_OF_TEXT, "<|end_of_text|>", "<eos>", "</s>", "[EOS]", "<EOS>", "<|eos|>"),
    *("<|startoftext|>", "<|begin_of_text|>", "<bos>", "<s>", "[BOS]", "<BOS>", "<|bos|>"),
)
PLAIN_PROBES = ("Hello, World", "  two  spaces\tand\r\nline ends \n\n")
# Between them these meet every normaliser, and every byte that UTF-8 can hold.
ROUND_TRIP_PROBES = (
    *PLAIN_PROBES,
    "\u00e9 e\u0301 \ufb01 \u2581 \u6f22\u5b57 \U0001f469\u200d\U0001f52c",
    "".join(map(chr, range(0x100))),
    "".join(map(chr, [*range(0x100, 0xD800, 0x40), *range(0xE000, 0x110000, 0x1000)])),
)


class Tokenizer:
    """A tokenizer that adds nothing to the text, and reads special tokens in it as plain text."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        backend.encode_special_tokens = True
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        self._backend = backend
        self.round_trips: RoundTrips | None = None
        """Set if it changes some text. Whatever it encodes is then checked."""
        added = backend.get_added_tokens_decoder()
        self._specials = {token.content: id for id, token in added.items() if token.special}
        self._added_text = {id: token.content for id, token in added.items() if not token.special}
        splitter = backend.pre_tokenizer
        self._splits_like_gpt2 = (
            isinstance(splitter, pre_tokenizers.ByteLevel)
            and splitter.use_regex
            and not splitter.add_prefix_space
            and backend.normalizer is None
            and not self._added_text
        )
        self.vocab_size: int = max(backend.get_vocab().values(), default=-1) + 1
        self.start_token: int | None = next(
            (self._specials[name] for name in START_TOKEN_NAMES if name in self._specials), None
        )
        """Opens every document. None only if the file has none and `add_start_token` was off."""

    @classmethod
    def load(cls, source: str | Path, *, add_start_token: bool = True) -> Self:
        """Load a tokenizer.json, a folder that holds one, or a Hugging Face repository's."""
        backend = _read_backend(_locate(source), source)
        tokenizer = cls(backend)
        changed = tokenizer._find_changed_text()
        if tokenizer.start_token is None and add_start_token:
            log.info("The tokenizer %s has no end-of-text token; added %s.", source, END_OF_TEXT)
            backend.add_special_tokens([END_OF_TEXT])
            tokenizer = cls(backend)
        if changed is not None:
            # One that changes even plain text serves a new model only if this corpus escapes that.
            is_suspect = add_start_token and changed in PLAIN_PROBES
            tokenizer.round_trips = RoundTrips(refused_as=str(source) if is_suspect else None)
        return tokenizer

    @classmethod
    def load_pretrained(cls, path: Path, model: str, end_ids: Sequence[object]) -> Self:
        """That of a frozen model, which must be taken as it is, even if it changes rare text.

        `end_ids` are those of the tokens with which its configuration ends or begins a text.
        """
        tokenizer = cls(backend := _read_backend(path, path))
        if tokenizer.start_token is None:
            tokenizer = cls(_with_usual_name(backend, end_ids))
        changed = tokenizer._find_changed_text()
        if changed in PLAIN_PROBES:
            raise InputError(
                f"The tokenizer of {model} changes even text such as {changed!a}. Give a --base "
                "whose tokenizer neither adds spaces nor changes the case."
            )
        if tokenizer.start_token is None:
            raise InputError(
                f"The tokenizer of {model} has no end-of-text token to put between documents. "
                "Give another --base."
            )
        tokenizer.round_trips = None if changed is None else RoundTrips()
        return tokenizer

    @property
    def start_spelling(self) -> str | None:
        return None if self.start_token is None else self._backend.id_to_token(self.start_token)

    def to_json(self) -> str:
        return self._backend.to_str()

    def save(self, path: str | Path) -> None:
        write_atomic(Path(path), self.to_json().encode())

    @functools.cached_property
    def digest(self) -> str:
        """Identifies what the tokenizer does, however a version of the library spells it."""
        spec = json.loads(self.to_json())
        model = spec["model"]
        merges = model.pop("merges", [])
        essence = [
            model.pop("vocab"),
            [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
            _without_defaults([model, spec["normalizer"], spec["pre_tokenizer"]]),
            sorted(self._specials.items()),
            sorted(self._added_text.items()),
        ]
        return hash_json(essence)

    def segments(self, pieces: Iterable[str]) -> Iterator[str]:
        """Cut text into strings for `encode_segments`. The ids do not depend on the pieces."""
        if self._splits_like_gpt2:
            return cut_at(GPT2_BOUNDARY, pieces)
        # Another pattern might merge across our cuts, so make the same cuts every time.
        return cut_at(WORD_BOUNDARY, by_line(pieces))

    def split(self, text: str) -> list[str]:
        """`segments` for a text that is all there."""
        if self._splits_like_gpt2 and len(text) <= SEGMENT_CHARS:
            return [text]
        return list(self.segments([text]))

    def encode_segments(self, segments: Sequence[str]) -> list[list[int]]:
        """Encode on all cores."""
        try:
            encodings = self._backend.encode_batch_fast(segments, add_special_tokens=False)
        except (TypeError, UnicodeError) as error:
            raise InputError("The text is not valid Unicode. Convert it to UTF-8.") from error
        except Exception as error:  # The library raises nothing more specific.
            raise InputError(f"The tokenizer cannot encode the text ({error}).") from error
        encoded = [encoding.ids for encoding in encodings]
        if self.round_trips:
            for text, ids in zip(segments, encoded, strict=True):
                self.round_trips.check(text, self.decode(ids))
        return encoded

    def encode(self, text: str) -> list[int]:
        return [id for ids in self.encode_stream([text]) for id in ids]

    def encode_beginning(self, text: str, size: int) -> list[int]:
        """The ids of its first `size` bytes. Only byte-level BPE can end inside a character."""
        head, splitter, ids = text.encode()[:size], self._backend.pre_tokenizer, []
        characters = head.decode(errors="ignore")
        if characters.encode() == head or splitter is None:
            return self.encode(characters)
        for word, _ in splitter.pre_tokenize_str(text):  # A letter of it stands for a byte.
            ids += [token.id for token in self._backend.model.tokenize(word[: max(0, size)])]
            size -= len(word)
        return ids

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Yield ids as soon as no later text can change them."""
        for segment in self.segments(pieces):
            yield self.encode_segments([segment])[0]

    def token_bytes(self, id: int) -> bytes:
        """The bytes that a token stands for, which may be part of a character."""
        return self.vocabulary[id]

    @functools.cached_property
    def byte_lengths(self) -> npt.NDArray[np.int64]:
        return np.array([len(token) for token in self.vocabulary], dtype=np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens give no text, and an incomplete character gives U+FFFD."""
        return b"".join(map(self.vocabulary.__getitem__, ids)).decode(errors="replace")

    @functools.cached_property
    def vocabulary(self) -> list[bytes]:
        stages = (self._backend.normalizer, self._backend.pre_tokenizer)
        byte_level = any(b'"ByteLevel"' in stage.__getstate__() for stage in stages if stage)
        to_bytes = _from_byte_level if byte_level else _from_sentencepiece
        table = [b""] * self.vocab_size
        for token, id in self._backend.get_vocab(with_added_tokens=False).items():
            table[id] = to_bytes(token)
        for id, text in self._added_text.items():
            table[id] = text.encode()
        for id in self._specials.values():
            table[id] = b""
        return table

    def _find_changed_text(self) -> str | None:
        spellings = " x ".join([*self._specials, *self._added_text.values()])
        for text in (*ROUND_TRIP_PROBES, spellings):
            try:
                if self.decode(self.encode(text)) != text:
                    return text
            except InputError:  # A model without an unknown token raises on what it lacks.
                return text
        return None


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str] = DEFAULT_SPECIAL_TOKENS
) -> Tokenizer:
    """Train byte-level BPE. Too little text gives fewer tokens than `vocab_size`."""
    smallest, largest = 256 + len(special_tokens), 1 << 22
    if not smallest <= vocab_size <= largest:
        raise InputError(
            f"A vocabulary of {vocab_size} is not possible: every byte and special token needs an "
            f"entry. Choose a --vocab-size from {smallest} to {largest}."
        )
    backend = tokenizers.Tokenizer(models.BPE())
    # Text is split before merging by GPT-2's pattern, which Axiom needs.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=True)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=list(special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    segments = (segment for text in texts for segment in cut_at(WORD_BOUNDARY, [text]))
    backend.train_from_iterator(segments, trainer)
    return Tokenizer(backend)


def load_if_whole(path: Path, digest: str | None) -> Tokenizer | None:
    """With no `digest`, any tokenizer that loads will do."""
    try:
        tokenizer = Tokenizer.load(path, add_start_token=False)
    except InputError:
        return None
    return tokenizer if digest in (None, tokenizer.digest) else None


def find_tokenizer(paths: Iterable[Path], digest: str | None) -> Tokenizer | None:
    return next(filter(None, (load_if_whole(path, digest) for path in paths)), None)


def _read_backend(path: Path, source: str | Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"Cannot read the tokenizer {path}: {error.strerror}. Check the path."
        ) from error
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(
            f"{source} is not a usable tokenizer ({error}). Give a Hugging Face "
            "tokenizer.json, or leave out --tokenizer to train one."
        ) from error


def _with_usual_name(backend: tokenizers.Tokenizer, ids: Sequence[object]) -> tokenizers.Tokenizer:
    """Renames the first of these that is an added token, so that a saved copy finds it by name."""
    spec, vocabulary = json.loads(backend.to_str()), backend.get_vocab()
    added = (token for id in ids for token in spec["added_tokens"] if token["id"] == id)
    if (token := next(added, None)) is None:
        return backend
    old = token["content"]
    new = next(name for name in START_TOKEN_NAMES if name == old or name not in vocabulary)
    token |= {"content": new, "special": True}
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {new if x == old else x: id for x, id in model["vocab"].items()}
    else:
        model["vocab"] = [[new if x == old else x, score] for x, score in model["vocab"]]
    if model.get("unk_token") == old:
        model["unk_token"] = new
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _locate(source: str | Path) -> Path:
    path = Path(source)
    if path.is_dir():
        return path / "tokenizer.json"
    is_hub_name = isinstance(source, str) and re.fullmatch(HUB_NAME, source)
    if path.exists() or not is_hub_name or path.suffix.lower() == ".json":
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(str(source), "tokenizer.json"))
    except Exception as error:  # Its own errors, and those of whichever HTTP client it uses.
        raise InputError(
            f"The tokenizer {source} is not a file, and Hugging Face gave no tokenizer.json for "
            f"that name ({type(error).__name__}). Check the name and the network, or give a file."
        ) from error


def _without_defaults(value: Any) -> Any:
    """Drop settings that are off, as those that a new version of the library adds will be."""
    if isinstance(value, list):
        return [_without_defaults(item) for item in value]
    if isinstance(value, dict):
        return {k: _without_defaults(v) for k, v in value.items() if v and k != "trim_offsets"}
    return value


# Byte-level vocabularies spell the bytes that do not print as the characters from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _from_byte_level(token: str) -> bytes:
    return token.translate(_TO_LATIN_1).encode("latin-1", errors="replace")


def _from_sentencepiece(token: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("\u2581", " ").encode()
