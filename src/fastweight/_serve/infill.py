"""llama.cpp's `/infill`. The model continues the prefix, and recalls the text around it."""

import dataclasses
import re
import time
from collections.abc import Generator, Iterator
from typing import Any

from fastweight._inference.generation.continuation import Step
from fastweight._serve import limits
from fastweight._serve.completer import Completer, check_length
from fastweight._serve.request_bodies import InfillBody
from fastweight._serve.responses import RequestError
from fastweight._serve.scheduler import Work

_LINE_START = re.compile(r"\n([ \t]*)\S")


def infill_replies(completer: Completer, body: InfillBody) -> Work[dict[str, Any]]:
    """One for each of `n_cmpl`."""
    if body.stream:
        raise RequestError("/infill does not stream. Use /v1/completions.", field="stream")
    started = time.monotonic()
    n_predict = limits.MAX_TOKENS if body.n_predict < 0 else body.n_predict
    settings = body.sampling(n_predict, body.n_cmpl)
    stops = tuple(each.replace("\r\n", "\n") for each in settings.stop)
    settings = dataclasses.replace(settings, stop=stops)
    extra = "\n".join(file.text for file in body.input_extra)
    # Training reads CRLF as LF.
    texts = (body.input_prefix + body.prompt, extra, body.input_suffix)
    line_end = "\r\n" if "\r\n" in texts[0] + texts[2] else "\n"
    prefix, *asides = (text.replace("\r\n", "\n") for text in texts)
    prompt = completer.prepare(prefix, asides)
    check_length(prompt.tokens)
    scorer, cached = yield from completer.read(prompt)
    read = _timings("prompt", len(prompt.sure) + len(prompt.held) - cached, started)
    for index in range(body.n_cmpl):
        # Editors name no temperature. They are best served by the likeliest text first.
        is_greedy = not index and "temperature" not in body.model_fields_set
        own = dataclasses.replace(settings, temperature=0.0) if is_greedy else settings
        started = time.monotonic()
        steps = completer.complete(scorer, prompt, own, index) if n_predict else iter(())
        content, count = yield from _until_cut(steps, body, started)
        content = re.sub(r"\r?\n", line_end, content)
        timings = read | _timings("predicted", count, started)
        reply = {"content": content, "stop": True, "truncated": False, "tokens_cached": cached}
        # llama.vscode reads the nested keys, and llama.vim the flat ones.
        yield reply | {"timings": timings} | {f"timings/{k}": v for k, v in timings.items()}


def _until_cut(
    steps: Iterator[Step], body: InfillBody, started: float
) -> Generator[None, None, tuple[str, int]]:
    """The text and the number of tokens. It ends before a line that is indented too little, or
    with the last whole line once the time is up."""
    content, count = "", 0
    for count, step in enumerate(steps, 1):
        last_break = max(0, content.rfind("\n"))
        content += step.text
        for line in _LINE_START.finditer(content, last_break):
            if len(line[1]) < body.n_indent:
                return content[: line.start()], count
        if 0 < body.t_max_predict_ms < 1000 * (time.monotonic() - started) and "\n" in content:
            return content[: content.rfind("\n")], count
        yield
    return content, count


def _timings(phase: str, tokens: int, started: float) -> dict[str, float]:
    milliseconds = max(1e-3, 1000 * (time.monotonic() - started))
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": round(milliseconds, 3),
        f"{phase}_per_token_ms": round(milliseconds / max(1, tokens), 3),
        f"{phase}_per_second": round(1000 * tokens / milliseconds, 3),
    }
