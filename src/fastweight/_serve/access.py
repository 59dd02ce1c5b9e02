"""Who may use the server. A model quotes its corpus, so to reach it is to read that text."""

import dataclasses
import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import Scope

from fastweight._serve.peers import OwnerCheck
from fastweight._serve.responses import RequestError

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
