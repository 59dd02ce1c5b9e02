"""JSON as the clients need it, and OpenAI's error object."""

import json
from typing import Any

from starlette.responses import Response

from fastweight._errors import InputError


class RequestError(InputError):
    """A refusal that names its HTTP status, or the field at fault."""

    def __init__(self, message: str, status: int = 400, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


def encode(content: Any, spaced: bool = False) -> str:
    """llama.vim drops a reply that has a space after `"content":`."""
    separators = (",", ": " if spaced else ":")
    return json.dumps(content, separators=separators, allow_nan=False, ensure_ascii=False)


def json_response(content: Any, status: int = 200, *, spaced: bool = False) -> Response:
    # A message may quote a lone surrogate from the request.
    body = encode(content, spaced).encode(errors="replace")
    return Response(body, status, media_type="application/json")


def error_object(error: RequestError) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"type": kinds.get(error.status, kind), "param": error.field, "code": None}
    return {"error": {"message": str(error), **fields}}


def error_response(error: RequestError) -> Response:
    return json_response(error_object(error), error.status)
