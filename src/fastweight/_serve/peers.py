"""Whether the other end of a loopback connection belongs to the user who runs this process."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable

import psutil

Address = tuple[str, int]
OwnerCheck = Callable[[Address, Address], bool]
"""Takes the client's address and the server's."""

# From sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _LISTENING = 4, 20, 1, 10
_ANY_STATE = _NO_COOKIE = 0xFFFFFFFF
_HEADER, _REPLY = struct.Struct("=IHHII"), struct.Struct("=4xH10x xB62xII")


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
