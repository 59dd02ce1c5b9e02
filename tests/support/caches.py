"""Making a token cache with no run around it."""

from pathlib import Path

from fastweight._tokens.cache_builder import TokenSettings
from fastweight._tokens.preparation import Preparation
from fastweight._tokens.tokenizer import DEFAULT_SPECIAL_TOKENS, Tokenizer


def prepare(
    paths,
    folder,
    *,
    tokenizer=None,
    vocab_size=1024,
    special_tokens=DEFAULT_SPECIAL_TOKENS,
    max_tokens=None,
    frozen=False,
    **reading,
):
    tokenizer = Tokenizer.load(tokenizer) if isinstance(tokenizer, str | Path) else tokenizer
    request = TokenSettings(tokenizer, vocab_size, list(special_tokens), max_tokens)
    with Preparation(paths, folder, request, **reading) as preparation:
        return preparation.reuse(frozen=frozen) or preparation.build(999)
