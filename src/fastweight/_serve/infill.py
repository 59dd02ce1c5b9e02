"""Filling in the middle: llama.cpp's `/infill`, and the prompts in which other editors ask."""

import re
import time
from typing import Any, NamedTuple

from fastweight._inference.suggesting.suggester import MOST_TOKENS
from fastweight._serve.completer import Completer
from fastweight._serve.limits import RequestError
from fastweight._serve.request_bodies import InfillBody
from fastweight._serve.scheduler import Work

_LINE_START = re.compile(r"(?:\r?\n)+([ \t]*)\S")

# What comes before the prefix, before the suffix, and before the answer.
_TEMPLATES = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Stable Code, Granite, Mellum
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),  # Seed-Coder
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek
    ("<PRE> ", " <SUF>", " <MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # CodeGeeX
)
_FILE_MARKER = re.compile(r"<\|?(?:s|repo_?name|file_?name|file_sep|file_separator)\|?>|\+{5} ")
_ANY_MARKER = re.compile(
    r"<[|\uff5c\[]?(?i:fim)(?![a-z])[^<>\s]{0,24}>"
    r"|<[|\uff5c][^<>\s]{0,24}(?i:prefix|suffix|middle|hole|mask|fill)[^<>\s]{0,24}>"
    r"|<\|?(?i:suf|mid|middle|fill_me)\|?>|<COMPLETION>|\[(?:PREFIX|SUFFIX|MID|MIDDLE)\]"
)
_LAST_MARKER = re.compile(f"(?:{_ANY_MARKER.pattern})$")


def infill_replies(completer: Completer, body: InfillBody) -> Work[dict[str, Any]]:
    """One for each of `n_cmpl`."""
    if body.stream:
        raise RequestError("/infill does not stream. Use /v1/completions.", field="stream")
    started = time.monotonic()
    settings = body.sampling(MOST_TOKENS if body.n_predict < 0 else body.n_predict, body.n_cmpl)
    prefix, extra = body.input_prefix + body.prompt, "\n".join(x.text for x in body.input_extra)
    place = completer.place(prefix, body.input_suffix, extra, settings.stop)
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


class Surroundings(NamedTuple):
    prefix: str
    suffix: str
    extra: str = ""


def take_apart(prompt: str) -> Surroundings | None:
    """None for plain text, which may well mention a marker, but neither begins nor ends with it."""
    for before_prefix, before_suffix, before_answer in _TEMPLATES:
        body, is_closed, answer = prompt.rpartition(before_answer)
        if not is_closed:
            body, answer = prompt, ""
        if answer.strip() in ("", "<|assistant|>"):
            answer = ""
        extra, is_opened, prefix = body.partition(before_prefix)
        extra, is_suffix_first, suffix = extra.partition(before_suffix)
        if not is_suffix_first:
            prefix, _, suffix = prefix.partition(before_suffix)
        is_at_an_end = not extra or _FILE_MARKER.match(extra) or (is_closed and not answer)
        if is_opened and (is_closed or is_suffix_first) and is_at_an_end:
            return Surroundings(prefix + answer, suffix, _FILE_MARKER.sub("\n", extra))
    if marker := _ANY_MARKER.match(prompt) or _LAST_MARKER.search(prompt.rstrip()[-64:]):
        raise RequestError(
            f"The prompt has {marker[0]}, but is not a whole fill-in template that this server "
            "knows. Use <fim_prefix>...<fim_suffix>...<fim_middle>, or the field suffix.",
            field="prompt",
        )
    return None
