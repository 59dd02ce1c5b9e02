"""OpenAI's `/v1/completions`, as a series of chunks that are streamed or joined."""

import codecs
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastweight._inference.generation.continuation import Finish, Step
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.suggesting.suggester import MOST_TOKENS
from fastweight._serve.completer import Completer, check_length
from fastweight._serve.infill import Surroundings, take_apart
from fastweight._serve.request_bodies import CompletionBody
from fastweight._serve.scheduler import Work

Json = dict[str, Any]
_Entry = tuple[bytes, float | None, dict[str, float] | None]
"""A token, its log-probability, and those of the likeliest tokens in its place."""

_LEAST_LOG_PROB = -9999.0  # JSON has no infinity.


class _Choice:
    def __init__(self, index: int, has_log_probs: bool, end_token: str) -> None:
        self._index, self._has_log_probs, self._end_token = index, has_log_probs, end_token
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def chunk(self, text: str, entries: Sequence[_Entry], finish: Finish | None = None) -> Json:
        log_probs = None
        if self._has_log_probs:
            log_probs = {
                "tokens": [_spell(token) or self._end_token for token, _, _ in entries],
                "token_logprobs": [log_prob for _, log_prob, _ in entries],
                "top_logprobs": [top for _, _, top in entries],
                "text_offset": [self._advance(token) for token, _, _ in entries],
            }
        choice = {"index": self._index, "text": text, "logprobs": log_probs}
        return {"choices": [choice | {"finish_reason": finish}]}

    def _advance(self, token: bytes) -> int:
        before = self._offset
        self._offset += len(self._decoder.decode(token))
        return before


def completion_chunks(completer: Completer, body: CompletionBody) -> Work[Json]:
    """Each has one choice, except the last, which has none and holds the usage."""
    given, tokenizer = body.prompts(), completer.tokenizer
    settings = body.sampling(body.max_tokens, len(given) * body.n)
    cursors = [_surroundings(each, body) for each in given]
    # A suggestion is not drawn token by token, so it has no log-probabilities.
    if body.logprobs is None and any(cursors):
        pairs = zip(given, cursors, strict=True)
        around = [found or Surroundings(each, "") for each, found in pairs]
        yield from _suggestion_chunks(completer, body, around, settings.stop)
        return
    prompts, prompt_tokens, generated, cached = [], 0, 0, 0
    for each, found in zip(given, cursors, strict=True):
        prompts.append(completer.prepare(*found or (each, body.suffix)))
        prompt_tokens += prompts[-1].tokens
        check_length(prompt_tokens * (body.n if body.echo else 1))
    for number, (own, prompt) in enumerate(zip(given, prompts, strict=True)):
        scorer, echoed = None, list[_Entry]()
        if body.echo and body.logprobs is not None:
            ids = completer.encode(own) if isinstance(own, str) else own
            scorer = yield from _score(completer, ids, body.logprobs, echoed)
        if settings.max_tokens and (scorer is None or isinstance(own, str) or prompt.asides):
            scorer, reused = yield from completer.read(prompt)
            cached += reused
        for index in range(number * body.n, (number + 1) * body.n):
            choice = _Choice(index, body.logprobs is not None, tokenizer.start_spelling or "")
            if body.echo:
                yield choice.chunk(own if isinstance(own, str) else tokenizer.decode(own), echoed)
            if scorer is None or not settings.max_tokens:
                yield choice.chunk("", [], "length")
                continue
            for step in completer.complete(scorer, prompt, settings, index):
                generated += 1
                yield choice.chunk(step.text, _entries_of(step, body.logprobs), step.finish)
    yield _usage(prompt_tokens, generated, cached)


def _surroundings(prompt: str | list[int], body: CompletionBody) -> Surroundings | None:
    """Those of a cursor, if the prompt stands for one."""
    if body.echo or not isinstance(prompt, str):
        return None
    if found := take_apart(prompt):
        return found._replace(suffix=found.suffix or body.suffix)
    return Surroundings(prompt, body.suffix) if "suffix" in body.model_fields_set else None


def _suggestion_chunks(
    completer: Completer, body: CompletionBody, cursors: list[Surroundings], stops: Sequence[str]
) -> Work[Json]:
    max_tokens = body.max_tokens if "max_tokens" in body.model_fields_set else MOST_TOKENS
    prompt_tokens, generated, cached = 0, 0, 0
    for number, surroundings in enumerate(cursors):
        place = completer.place(*surroundings, stops)
        prompt_tokens, cached = prompt_tokens + place.tokens, cached + place.cached_tokens
        suggestions = yield from completer.suggest(place, max_tokens, body.n)
        for index, each in enumerate(suggestions, number * body.n):
            generated += len(completer.tokenizer.encode(each.text))
            choice = {"index": index, "text": each.text, "confidence": each.confidence}
            yield {"choices": [choice | {"logprobs": None, "finish_reason": "stop"}]}
    yield _usage(prompt_tokens, generated, cached)


def _usage(prompt_tokens: int, generated: int, cached: int) -> Json:
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    return {"choices": [], "usage": usage}


def envelope(model: str) -> Json:
    """The fields that every chunk of one answer has."""
    identity = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
    return identity | {"created": int(time.time()), "model": model}


def join_chunks(chunks: Sequence[Json]) -> Json:
    parts: dict[int, list[Json]] = {}
    for chunk in chunks[:-1]:
        (choice,) = chunk["choices"]
        parts.setdefault(choice["index"], []).append(choice)
    choices = [each[-1] | {"text": "".join(x["text"] for x in each)} for each in parts.values()]
    for choice, each in zip(choices, parts.values(), strict=True):
        if names := choice["logprobs"]:
            choice["logprobs"] = {
                name: [value for part in each for value in part["logprobs"][name]] for name in names
            }
    return {"choices": choices, "usage": chunks[-1]["usage"]}


def _score(
    completer: Completer, ids: list[int], count: int, entries: list[_Entry]
) -> Generator[None, None, Scorer]:
    bytes_of, parts = completer.tokenizer.token_bytes, completer.score(ids)
    while True:
        try:
            part, log_probs = next(parts)
        except StopIteration as end:
            return end.value
        if log_probs is None:
            entries.append((bytes_of(part[0]), None, None))
        else:
            entries += _entries(log_probs, part, bytes_of, count)
        yield


def _entries_of(step: Step, count: int | None) -> list[_Entry]:
    if count is None:
        return []
    logits, chosen, bytes_of = step.draw
    log_probs = torch.from_numpy(np.asarray(logits))[None].log_softmax(-1)
    return list(_entries(log_probs, [chosen], bytes_of, count))


def _entries(
    log_probs: Tensor, chosen: list[int], bytes_of: Callable[[int], bytes], count: int
) -> Iterator[_Entry]:
    """As with OpenAI, the chosen token is always among the likeliest ones that are listed."""
    log_probs = log_probs.float().cpu().clamp(min=_LEAST_LOG_PROB)
    values, tokens = (x.tolist() for x in log_probs.topk(min(count, log_probs.shape[1])))
    own = log_probs[range(len(chosen)), chosen].tolist()
    for row, token in enumerate(chosen):
        top: dict[str, float] = {}
        for other, value in zip([*tokens[row], token], [*values[row], own[row]], strict=True):
            top.setdefault(_spell(bytes_of(other)), value)
        yield bytes_of(token), own[row], top


def _spell(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
