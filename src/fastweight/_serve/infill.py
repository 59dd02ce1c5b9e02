"""llama.cpp's `/infill`, which gives suggestions."""

import re
import time
from typing import Any

from fastweight._inference.suggesting.suggester import MOST_TOKENS
from fastweight._serve.completer import Completer
from fastweight._serve.request_bodies import InfillBody
from fastweight._serve.responses import RequestError
from fastweight._serve.scheduler import Work

_LINE_START = re.compile(r"(?:\r?\n)+([ \t]*)\S")


def infill_replies(completer: Completer, body: InfillBody) -> Work[dict[str, Any]]:
    """One for each of `n_cmpl`."""
    if body.stream:
        raise RequestError("/infill does not stream. Use /v1/completions.", field="stream")
    started = time.monotonic()
    settings = body.sampling(MOST_TOKENS if body.n_predict < 0 else body.n_predict, body.n_cmpl)
    prefix, extra = body.input_prefix + body.prompt, "\n".join(x.text for x in body.input_extra)
    place = completer.suggester.read(prefix, body.input_suffix, extra, settings.stop)
    read = _timings("prompt", place.tokens - place.cached_tokens, started)
    started = time.monotonic()
    for suggestion in (yield from completer.suggest(place, settings.max_tokens, body.n_cmpl)):
        content = _before_a_dedent(suggestion.text, body.n_indent)
        timings = read | _timings("predicted", len(completer.tokenizer.encode(content)), started)
        reply = {
            "content": content,
            "confidence": suggestion.confidence if content else 0.0,
            "stop": True,
            "truncated": place.is_truncated,
            "tokens_cached": place.cached_tokens,
        }
        # llama.vscode reads the nested keys, and llama.vim the flat ones.
        yield reply | {"timings": timings} | {f"timings/{k}": v for k, v in timings.items()}


def _before_a_dedent(text: str, indent: int) -> str:
    dedents = (line.start() for line in _LINE_START.finditer(text) if len(line[1]) < indent)
    return text[: next(dedents, None)]


def _timings(phase: str, tokens: int, started: float) -> dict[str, float]:
    milliseconds = max(1e-3, 1000 * (time.monotonic() - started))
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": round(milliseconds, 3),
        f"{phase}_per_token_ms": round(milliseconds / max(1, tokens), 3),
        f"{phase}_per_second": round(1000 * tokens / milliseconds, 3),
    }
