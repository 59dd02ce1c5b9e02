"""`fastweight prepare`."""

import dataclasses
import shlex
from typing import Any

from fastweight._cli.flags import Config, Corpus, Out, with_settings
from fastweight._cli.terminal import JsonFlag, say, show_json, terminal_progress
from fastweight._config import Settings
from fastweight._startup import command_started


@with_settings(["Data"], also=["arch", "recall"])
def prepare(
    *corpus: Corpus, out: Out, config: Config = None, json: JsonFlag = False, **settings: Any
) -> None:
    """Only train the tokenizer, fill the token cache and index it for recall."""
    from fastweight._text.wording import counted
    from fastweight._train.launch import prepare_only
    from fastweight._train.resolve import Request

    parsed = Settings.parse(settings, config)
    cache = prepare_only(Request.of(corpus, out, parsed, terminal_progress(), command_started()))
    if cache.skipped:  # A cache that is up to date is not read, so nothing else would say so.
        say(f"Skipped {counted(len(cache.skipped), 'item')}; --json lists what and why.")
    say(
        f"Prepared {counted(cache.documents, 'document')}: {cache.bytes:,} bytes as "
        f"{cache.tokens:,} tokens, from a vocabulary of {cache.tokenizer.vocab_size:,}.\n"
        f"Next: fastweight train --out {shlex.quote(str(out))}"
    )
    if json:
        show_json(
            {
                "documents": cache.documents,
                "bytes": cache.bytes,
                "tokens": cache.tokens,
                "validation_tokens": len(cache.val),
                "validation_overlap": cache.val_overlap,
                "vocab_size": cache.tokenizer.vocab_size,
                "skipped": [dataclasses.asdict(each) for each in cache.skipped],
                "fingerprint": cache.fingerprint,
            }
        )
