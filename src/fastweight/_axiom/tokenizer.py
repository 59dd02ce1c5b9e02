"""Tokenizer files for the Axiom engine, which embeds version 0.15.2 of `tokenizers`.

Given a file that it cannot read, the engine logs one line and serves an untrained model.
"""

import json
from collections.abc import Iterator
from typing import Any

import tokenizers

from fastweight._errors import InputError

# For each stage, the key under which a Sequence lists its parts, and the types that 0.15.2 knows.
KNOWN_STAGES = {
    "normalizer": (
        "normalizers",
        "BertNormalizer Lowercase NFC NFD NFKC NFKD Nmt Precompiled Prepend Replace Strip "
        "StripAccents",
    ),
    "pre_tokenizer": (
        "pretokenizers",
        "BertPreTokenizer ByteLevel CharDelimiterSplit Digits Metaspace Punctuation Split "
        "UnicodeScripts Whitespace WhitespaceSplit",
    ),
    "decoder": (
        "decoders",
        "BPEDecoder ByteFallback ByteLevel CTC Fuse Metaspace Replace Strip WordPiece",
    ),
}


def parse_tokenizer(content: str | bytes, source: object = "The tokenizer") -> Any:
    try:
        text = content.decode("utf-8-sig") if isinstance(content, bytes) else content
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(
            f"{source} cannot be parsed ({error}). Give a Hugging Face tokenizer.json."
        ) from error


def check_vocabulary(tokenizer: Any, vocab_size: int, source: object = "The tokenizer") -> None:
    ids = tokenizer.get_vocab().values()
    if len(ids) != vocab_size or max(ids) >= vocab_size:
        raise InputError(
            f"{source} has {len(ids)} tokens with ids up to {max(ids, default=0)}, but the model "
            f"has a vocabulary of {vocab_size}. Use the tokenizer that it was trained with."
        )


def engine_tokenizer(tokenizer_json: str) -> bytes:
    """The same tokenizer, spelled so that the engine gives the ids that training saw."""
    spec = json.loads(parse_tokenizer(tokenizer_json).to_str())
    # Training applies none of these, but the engine would.
    spec.update(post_processor=None, truncation=None, padding=None)
    for stage, (parts_key, known) in KNOWN_STAGES.items():
        for part in _parts(spec[stage], parts_key):
            if part["type"] not in known.split():
                raise _unsupported(f"a {part['type']} {stage}")
            if part["type"] == "Metaspace":
                if not part.pop("split") and stage == "pre_tokenizer":
                    raise _unsupported("a Metaspace pre_tokenizer that does not split")
                part["add_prefix_space"] = part["prepend_scheme"] != "never"
    model = spec["model"]
    if model["type"] == "BPE":
        if model.pop("ignore_merges"):
            raise _unsupported("ignore_merges")
        model.update(dropout=None, merges=[_merge_line(*pair) for pair in model["merges"]])
    return json.dumps(spec, ensure_ascii=False).encode()


def _parts(stage: dict[str, Any] | None, parts_key: str) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for part in stage[parts_key]:
            yield from _parts(part, parts_key)
    elif stage:
        yield stage


def _merge_line(left: str, right: str) -> str:
    # The reader splits each line at spaces, and takes "#version" for a header.
    if " " in left + right or left.startswith("#version"):
        raise _unsupported(f"the merge of {left!r} and {right!r}")
    return f"{left} {right}"


def _unsupported(feature: str) -> InputError:
    return InputError(
        f"The tokenizer uses {feature}, which the Axiom engine cannot follow. Train with a plain "
        "byte-level BPE tokenizer, such as the one made when --tokenizer is left out."
    )
