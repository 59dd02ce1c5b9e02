"""`fastweight generate`"""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fastweight._cli import flags
from fastweight._cli.terminal import JsonFlag, show_json, show_result
from fastweight._errors import InputError
from fastweight._progress import log


def generate(
    model: Path,
    /,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)] = "",
    max_tokens: int = 256,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: Annotated[flags.Repeatable, Parameter(allow_leading_hyphen=True)] = (),
    context: flags.Context = (),
    memory: Path | None = None,
    save_memory: Path | None = None,
    json: JsonFlag = False,
    using: flags.ModelFlags = flags.DEFAULT_MODEL,
    reading: flags.ContextFlags = flags.DEFAULT_CONTEXT,
) -> None:
    """Continue a prompt.

    Args:
        model: A run folder, a model folder or an Axiom .bin file.
        prompt: The text to continue. Without one, the model starts a document.
        max_tokens: The most tokens to add.
        temperature: 0 always takes the likeliest token.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the likeliest tokens that make up this share of the probability.
        repetition_penalty: Above 1, it makes the last 64 generated tokens less likely. Try 1.2.
        seed: The same seed gives the same text.
        stop: End just before this text. May be repeated.
        context: Files and folders to read before the prompt, or - for standard input.
        memory: Start from what --save-memory stored.
        save_memory: Store what was read, up to but not including the prompt, in this file. With
            recall, the file holds that text.
    """
    from fastweight._inference.generation.memory import check_destination
    from fastweight._inference.generation.sampling import Sampling

    settings: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop,
    }
    Sampling(**settings)  # Mistakes should show before a long context is read, not after.
    if save_memory:
        check_destination(save_memory)
        if not (context or memory):
            raise InputError(
                "--save-memory stores what comes before the prompt, and nothing does. Give the "
                "text with --context."
            )
    loaded = using.load(model)
    known = loaded.load_memory(memory) if memory else None
    if context:
        known = loaded.read(context, memory=known, adapt=using.adaptation, **reading.keywords())
    else:
        known = loaded._starting_point(known, using.adaptation)
    if save_memory:
        known.save(save_memory)
        warning = "" if loaded.recall == "off" else " It holds the text that was read."
        log.info("Saved the memory in %s.%s", save_memory, warning)
    pieces = loaded.stream(prompt, memory=known, **settings)
    if json:
        show_json({"text": "".join(pieces), "recall": loaded.recall})
    elif sys.stdout.isatty():
        _show(prompt, pieces)
    else:
        _pipe(pieces)


def _show(prompt: str, pieces: Iterable[str]) -> None:
    try:
        for piece in itertools.chain([prompt], pieces):
            show_result(piece, end="")
    finally:
        show_result("")


def _pipe(pieces: Iterable[str]) -> None:
    """Exactly the continuation, as UTF-8 whatever the locale."""
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(encoding="utf-8", newline="")
    for piece in pieces:
        print(piece, end="", flush=True)
