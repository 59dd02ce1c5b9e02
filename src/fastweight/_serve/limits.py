"""What the server refuses. docs/editors.md lists the same numbers."""

from fastweight._errors import InputError

BODY_BYTES = 4 << 20
HEADER_SECONDS, BODY_SECONDS = 10, 30
PROMPT_TOKENS = 1 << 17
"""Over all of a request's prompts, suffixes and extra files, and over all that it echoes."""
MAX_TOKENS = 4096
"""For one completion."""
COMPLETIONS = 32
"""In one request: its prompts times `n`."""
GENERATED_TOKENS = 1 << 15
"""The most that one request may ask for, over all its completions."""
LOGPROBS = 5
STOPS, STOP_CHARACTERS = 64, 256
RUNNING = 16
"""Requests that take turns on the model. Each holds a state, which with a base is large."""
OPEN_REQUESTS = 64
"""Running, waiting, or still sending their bodies."""


class RequestError(InputError):
    """A refusal that names its HTTP status, or the field at fault."""

    def __init__(self, message: str, status: int = 400, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field
