"""Who may use the server. A model quotes its corpus, so to reach it is to read that text."""

import contextlib
import dataclasses
import hmac
import ipaddress
import os
import re
import socket
import struct
import sys
from collections.abc import Callable, Collection

import psutil
from starlette.datastructures import Headers
from starlette.types import Scope

from fastweight._serve.responses import RequestError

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
