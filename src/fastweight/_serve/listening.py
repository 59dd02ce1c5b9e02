"""Opens the server's socket, decides who may use it, and runs it until a signal comes.

A model quotes its corpus, so to reach the server is to read that text.
"""

import asyncio
import contextlib
import dataclasses
import hmac
import ipaddress
import os
import re
import socket
import struct
import sys
from collections.abc import Callable, Collection, Sequence

import psutil
import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from fastweight._errors import InputError
from fastweight._progress import log
from fastweight._serve import limits
from fastweight._serve.limits import RequestError

KEY_VARIABLE = "FASTWEIGHT_API_KEY"
_SECONDS_TO_FINISH = 3
Address = tuple[str, int]
OwnerCheck = Callable[[Address, Address], bool]
"""Whether a loopback client, given with the server's address, is the user who runs this process."""

# From sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _LISTENING = 4, 20, 1, 10
_ANY_STATE = _NO_COOKIE = 0xFFFFFFFF
_HEADER, _REPLY = struct.Struct("=IHHII"), struct.Struct("=4xH10x xB62xII")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:]+))(?::\d*)?")


@dataclasses.dataclass(frozen=True)
class Access:
    api_key: str | None
    host_names: Collection[str]
    """In lower case. Loopback addresses are always allowed."""
    allows_any_address: bool
    """A page that rebinds its own name to us cannot send an address as the Host."""
    is_owner: OwnerCheck | None = None
    """Takes the place of a key."""

    def check(self, scope: Scope, *, is_private: bool) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._is_our_host(host):
            raise RequestError(
                f"The Host {host!r} is not this server. If it is, name it with --allow-host.", 403
            )
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            raise RequestError("Requests from web pages are refused.", 403)
        ends = scope["client"], scope["server"]  # A client that has hung up may have no address.
        if is_private and self.is_owner and not (all(ends) and self.is_owner(*ends)):
            raise RequestError(
                "Without a key, this server answers only the user who started it. To let others "
                "in, start it with --api-key.",
                403,
            )
        if is_private and self.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise RequestError("Send the API key, as `Authorization: Bearer KEY`.", 401)

    def _is_our_host(self, host: str) -> bool:
        if not (parts := _HOST.fullmatch(host)):
            return False
        if (name := parts[1] or parts[2]) in self.host_names:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or self.allows_any_address
        except ValueError:
            return False


def ask_the_kernel(client: Address, server: Address) -> bool:
    """One look-up on Linux, where reading /proc/net/tcp would walk all of the machine's sockets."""
    if sys.platform != "linux":
        raise OSError("Only Linux has sock_diag.")
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    hosts = (socket.inet_pton(family, host) for host, _ in (client, server))
    request = (
        struct.pack("=BB2xI", family, socket.IPPROTO_TCP, _ANY_STATE)
        + struct.pack("!HH16s16s", client[1], server[1], *hosts)
        + struct.pack("=III", 0, _NO_COOKIE, _NO_COOKIE)
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        size = _HEADER.size + len(request)
        link.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + request)
        reply = link.recv(4096).ljust(_REPLY.size, b"\0")
    kind, state, user, inode = _REPLY.unpack_from(reply)
    # A socket that has been closed has no inode, and passes for root's.
    return (
        (kind, user) == (_SOCK_DIAG_BY_FAMILY, os.geteuid()) and state != _LISTENING and inode > 0
    )


def search_own_processes(client: Address, server: Address) -> bool:
    """Any system lets a user list the sockets of their own processes. Clients tend to be new."""
    user = psutil.Process().username()
    for pid in reversed(psutil.pids()):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            for each in process.net_connections("tcp") if process.username() == user else ():
                ends = [
                    (x.ip.removeprefix("::ffff:"), x.port) for x in (each.laddr, each.raddr) if x
                ]
                if ends == [client, server]:
                    return True
    return False


def find_owner_check(listener: socket.socket) -> OwnerCheck | None:
    """The fastest that recognises a connection of our own, if any does."""
    host = listener.getsockname()[0]
    with (
        socket.create_server((host, 0), family=listener.family) as trial,
        socket.create_connection(trial.getsockname()[:2]) as link,
    ):
        for check in (ask_the_kernel, search_own_processes):
            with contextlib.suppress(OSError, psutil.Error):
                if check(link.getsockname()[:2], link.getpeername()[:2]):
                    return check
    return None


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
