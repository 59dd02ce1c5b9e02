"""The ASGI application: which route does what, and how each failure is answered."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fastweight._errors import FastweightError, InputError
from fastweight._progress import log
from fastweight._serve import limits
from fastweight._serve.completer import Completer
from fastweight._serve.infill import infill_replies
from fastweight._serve.limits import RequestError
from fastweight._serve.listening import Access
from fastweight._serve.openai_completions import Json, completion_chunks, envelope, join_chunks
from fastweight._serve.request_bodies import (
    CompletionBody,
    DetokenizeBody,
    InfillBody,
    TokenizeBody,
)
from fastweight._serve.scheduler import Scheduler, Work


class Application:
    def __init__(self, completer: Callable[[], Completer], model_name: str, access: Access) -> None:
        """`completer` gives the present one, which then serves a request to its end."""
        self._completer, self._model_name, self._access = completer, model_name, access
        self._scheduler, self._started, self._open_requests = Scheduler(), int(time.time()), 0
        self._routes = [
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/infill", self._infill, methods=["POST"]),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            Route("/tokenizer_info", self._tokenizer_info),
            Route("/v1/models", self._models),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((HTTPException, FastweightError, ClientDisconnect), self._refuse)
        self._router = Starlette(
            routes=self._routes, exception_handlers={**handlers, Exception: self._refuse}
        )
        self._router.router.redirect_slashes = False

    def stop(self) -> None:
        """End each open request after its turn, with an error that its client can read."""
        self._scheduler.is_stopping = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_probe = scope["path"] == "/health"
        try:
            self._access.check(scope, is_private=not is_probe)
            if self._open_requests >= limits.OPEN_REQUESTS and not is_probe:
                message = f"{limits.OPEN_REQUESTS} requests are open already. Try again shortly."
                raise RequestError(message, 429)
        except RequestError as error:
            return await _json_response(_error_object(error), error.status)(scope, receive, send)
        self._open_requests += 1
        try:
            await self._router(scope, receive, send)
        except asyncio.CancelledError:
            # The server gave up waiting for it, and would print the traceback.
            if not self._scheduler.is_stopping:
                raise
        finally:
            self._open_requests -= 1

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            known = ", ".join(f"{min(route.methods or ())} {route.path}" for route in self._routes)
            message = f"There is no {request.method} {request.scope['path']}. There are {known}."
            error = RequestError(message, error.status_code)
        refusal = _as_request_error(error)
        return _json_response(_error_object(refusal), refusal.status)

    async def _complete(self, request: Request) -> Response:
        body = CompletionBody.parse(await _read_body(request))
        work, common = completion_chunks(self._completer(), body), envelope(self._model_name)
        if not body.stream:
            return _json_response(common | join_chunks(await self._gather(request, work)))
        turns = self._turns(request, work)
        first = await anext(turns)  # So that a refusal still has its status.

        def as_events(chunks: list[Json]) -> str:
            wanted = (x for x in chunks if x["choices"] or body.stream_options.include_usage)
            return "".join(f"data: {_to_json(common | chunk)}\n\n" for chunk in wanted)

        async def events() -> AsyncIterator[str]:
            try:
                yield as_events(first)
                async for chunks in turns:
                    yield as_events(chunks)
            except Exception as error:
                if not isinstance(error, FastweightError | ClientDisconnect):
                    log.warning("A streamed request failed with %r.", error)
                yield f"data: {_to_json(_error_object(_as_request_error(error)))}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    async def _infill(self, request: Request) -> Response:
        body = InfillBody.parse(await _read_body(request))
        replies = await self._gather(request, infill_replies(self._completer(), body))
        # Given an empty suggestion, llama.vim would show its statistics and swallow the Tab key.
        is_for_vim_to_drop = bool(body.response_fields) and not replies[0]["content"]
        return _json_response(replies if body.n_cmpl > 1 else replies[0], spaced=is_for_vim_to_drop)

    async def _tokenize(self, request: Request) -> Response:
        text, completer = TokenizeBody.parse(await _read_body(request)).prompt, self._completer()

        def work() -> Iterator[Json]:
            # lm-eval finds the end token's id by asking for its spelling alone.
            is_end = text == completer.tokenizer.start_spelling
            ids = [completer.tokenizer.start_token] if is_end else completer.encode(text)
            yield {"tokens": ids, "count": len(ids)}

        return _json_response((await self._gather(request, work()))[0])

    async def _detokenize(self, request: Request) -> Response:
        ids = DetokenizeBody.parse(await _read_body(request)).tokens
        (completer := self._completer()).check_ids(ids, "tokens")
        text = completer.tokenizer.decode(ids)
        return _json_response({"prompt": text, "content": text})

    async def _tokenizer_info(self, request: Request) -> Response:
        spelling = self._completer().tokenizer.start_spelling
        return _json_response({f"{role}_token": spelling for role in ("bos", "eos", "pad")})

    async def _models(self, request: Request) -> Response:
        model = {"id": self._model_name, "object": "model", "owned_by": "fastweight"}
        return _json_response({"object": "list", "data": [model | {"created": self._started}]})

    async def _health(self, request: Request) -> Response:
        self._completer()  # Refuses while there is no model yet.
        return _json_response({"status": "ok"})

    async def _gather(self, request: Request, work: Work[Json]) -> list[Json]:
        return [each async for results in self._turns(request, work) for each in results]

    async def _turns(self, request: Request, work: Work[Json]) -> AsyncIterator[list[Json]]:
        queue = asyncio.Queue[Any]()
        running = self._scheduler.run(work, queue.put_nowait, request.is_disconnected)
        task = asyncio.create_task(running)
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (results := await queue.get()) is not None:
                yield results
            if not task.result():
                raise ClientDisconnect
        finally:
            task.cancel()


async def _read_body(request: Request) -> bytes:
    """Starlette's own limit would answer in plain text."""
    too_large = RequestError(f"The body is larger than {limits.BODY_BYTES >> 20} MiB.", 413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise RequestError(f"The body took more than {limits.BODY_SECONDS} s.", 408) from None
    return bytes(body)


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InputError | ClientDisconnect):
        return RequestError(str(error))
    is_ours = isinstance(error, FastweightError)
    return RequestError(str(error) if is_ours else "The server failed. See its log.", 500)


def _to_json(content: Any, spaced: bool = False) -> str:
    """llama.vim drops a reply that has a space after `"content":`."""
    separators = (",", ": " if spaced else ":")
    return json.dumps(content, separators=separators, allow_nan=False, ensure_ascii=False)


def _json_response(content: Any, status: int = 200, *, spaced: bool = False) -> Response:
    # A message may quote a lone surrogate from the request.
    body = _to_json(content, spaced).encode(errors="replace")
    return Response(body, status, media_type="application/json")


def _error_object(error: RequestError) -> Json:
    """In OpenAI's form."""
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"type": kinds.get(error.status, kind), "param": error.field, "code": None}
    return {"error": {"message": str(error), **fields}}
