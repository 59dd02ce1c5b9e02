"""How the processes of one attempt find each other in a store that outlives them.

torchrun's store still has the addresses of dead workers. Its count of restarts cannot tell the
attempts apart, since each agent counts only the failures that it saw itself.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from torch.distributed import DistError, PrefixStore, Store  # type: ignore[attr-defined]

Result = TypeVar("Result")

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

    def roll_call() -> list[int]:
        silent, deadline = list(range(size)), time.monotonic() + _ROLL_CALL_SECONDS
        store.set(f"waited/{rank}", "")
        while (silent := _absent(store, "waited", silent)) and time.monotonic() < deadline:
            time.sleep(10 * _POLL_SECONDS)
        return silent

    with contextlib.suppress(DistError, TimeoutError):  # The store may have failed with them.
        return with_deadline(2 * _ROLL_CALL_SECONDS, roll_call)
    return []


def with_deadline(seconds: float, work: Callable[[], Result]) -> Result:
    """A call to a store whose host is frozen never returns, whatever the store's own timeout."""
    outcome = Future[Result]()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)


def spell_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _absent(store: Store, topic: str, ranks: list[int]) -> list[int]:
    return [rank for rank in ranks if not store.check([f"{topic}/{rank}"])]
