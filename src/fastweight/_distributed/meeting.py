"""How the processes of one attempt find each other in a store that outlives them.

torchrun's store still has the addresses of dead workers. Its count of restarts cannot tell the
attempts apart, since each agent counts only the failures that it saw itself.
"""

import contextlib
import secrets
import time

from torch.distributed import DistError, PrefixStore, Store  # type: ignore[attr-defined]

_POLL_SECONDS = 0.01
_ROLL_CALL_SECONDS = 2.0


def fresh_store(store: Store, rank: int, size: int, timeout: float) -> Store:
    """A part of `store` that only these processes have. Raises TimeoutError or DistError."""
    shared, token = PrefixStore("fastweight", store), secrets.token_hex(16)
    if rank:
        shared.set(f"greeting/{rank}", token)
        own = PrefixStore(shared.get(f"answer/{token}").decode(), shared)
        own.set(f"joined/{rank}", "")
        return own
    # A greeting may be that of a dead process, so answer each until its rank has joined.
    own, deadline = PrefixStore(token, shared), time.monotonic() + timeout
    awaited = list(range(1, size))
    while awaited := _absent(own, "joined", awaited):
        if time.monotonic() > deadline:
            raise TimeoutError(spell_ranks(awaited))
        for other in awaited:
            if shared.check([f"greeting/{other}"]):
                shared.set(f"answer/{shared.get(f'greeting/{other}').decode()}", token)
        time.sleep(_POLL_SECONDS)
    return own


def silent_ranks(store: Store, rank: int, size: int) -> list[int]:
    """After a failed wait, those that do not report that they were waiting too."""
    silent, deadline = list(range(size)), time.monotonic() + _ROLL_CALL_SECONDS
    with contextlib.suppress(DistError):  # The store may have gone with the process that failed.
        store.set(f"waited/{rank}", "")
        while (silent := _absent(store, "waited", silent)) and time.monotonic() < deadline:
            time.sleep(10 * _POLL_SECONDS)
        return silent
    return []


def spell_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _absent(store: Store, topic: str, ranks: list[int]) -> list[int]:
    return [rank for rank in ranks if not store.check([f"{topic}/{rank}"])]
