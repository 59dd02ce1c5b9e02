"""Opening the server's socket, and running it until a signal comes."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Sequence

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from fastweight._errors import InputError
from fastweight._progress import log
from fastweight._serve import limits
from fastweight._serve.access import Access, find_owner_check

KEY_VARIABLE = "FASTWEIGHT_API_KEY"
_SECONDS_TO_FINISH = 3


def listen(
    host: str, port: int, api_key: str | None, allowed_hosts: Sequence[str]
) -> tuple[socket.socket, Access]:
    """Before the model is loaded, so that a mistake shows at once. Early clients simply wait."""
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}.")
    if api_key is not None and not (api_key and all("!" <= each <= "~" for each in api_key)):
        raise InputError("The API key must be one or more printable ASCII characters, no spaces.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not is_loopback and api_key is None:
            raise InputError(
                f"Other machines could reach {host}, and read the corpus through the model. Give "
                f"--api-key, or set {KEY_VARIABLE}."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Give another --host or --port."
        ) from error
    # Accepted sockets inherit it. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    names = ["localhost", host, *allowed_hosts, *([] if is_loopback else [socket.gethostname()])]
    is_owner = None
    if api_key is None and (is_owner := find_owner_check(listener)) is None:
        log.warning(
            "This system does not tell who is connecting, so each of its users can read the corpus "
            "through the server. If it has others, give --api-key."
        )
    return listener, Access(api_key, {name.lower() for name in names}, not is_loopback, is_owner)


def url_of(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


class _ImpatientProtocol(H11Protocol):
    """uvicorn waits for a request's headers for ever, and each wait holds a file descriptor."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_headers()

    def _await_headers(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(limits.HEADER_SECONDS, self._close_if_waiting)

    def _close_if_waiting(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def run_server(application: ASGIApp, listener: socket.socket, on_stop: Callable[[], None]) -> None:
    """On SIGINT or SIGTERM it answers the open requests, and then the signal takes its course."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            on_stop()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        application,
        interface="asgi3",
        http=_ImpatientProtocol,
        lifespan="off",
        ws="none",
        log_level="warning",
        proxy_headers=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    Server(config).run([listener])
