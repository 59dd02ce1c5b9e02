"""Several processes: joining them, agreeing among them, and noticing when one is lost."""

import contextlib
import datetime
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import DistError, PrefixStore, Store  # type: ignore[attr-defined]

from fastweight._distributed.process_group import ProcessGroup, Result
from fastweight._errors import FastweightError

RANK_TIMEOUT = 300.0
_LONGEST_TIMEOUT = 365 * 86400.0  # gloo's clock overflows on much more.
_PULSE_SECONDS, _SECONDS_TO_LEAVE = 0.5, 10.0
# gloo says the second of a collective that was under way when another timed out.
_TIMEOUT_PHRASES = ("timed out", "application timeout")
_POLL_SECONDS = 0.01
_ROLL_CALL_SECONDS = 2.0


def all_gather(*arguments: Any, **options: Any) -> Any:
    """torch has renamed this collective and the next, and warns of their former names."""
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return collective(*arguments, **options)


def reduce_scatter(*arguments: Any) -> Any:
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return collective(*arguments)


class LostRankError(FastweightError):
    """Another process has died or is stuck. This one ends, so that torchrun can restart all."""


class GlooGroup(ProcessGroup):
    """Decisions travel over a gloo group of their own, so they never wait for a GPU."""

    def __init__(self, gloo: Any, timeout: float, store: Any) -> None:
        self._gloo, self._timeout, self._store = gloo, timeout, store
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, self._gloo)
        return tensor.tolist()

    def all_sum(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def all_max(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def on_all_ranks(self, work: Callable[[], Result], *, is_slow: bool = False) -> Result:
        failure = None
        with self._pulsing() if is_slow else contextlib.nullcontext():
            try:
                result = work()
            except FastweightError as error:
                failure = error
        if not self.all_max(failure is not None)[0]:
            return result
        failures: list[Any] = [None] * self.world_size
        dist.all_gather_object(failures, failure, self._gloo)
        first = next(filter(None, failures))
        # Of one type, so that all handle it alike.
        raise failure if failure and type(failure) is type(first) else first

    def on_rank_zero(self, work: Callable[[], Result], *, is_slow: bool = False) -> Result:
        own: Callable[[], Any] = work if self.is_rank_zero else lambda: None
        box = [self.on_all_ranks(own, is_slow=is_slow)]
        dist.broadcast_object_list(box, 0, self._gloo)
        return box[0]

    @contextlib.contextmanager
    def duplicate(self) -> Iterator[ProcessGroup]:
        gloo = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=self._timeout))
        try:
            yield GlooGroup(gloo, self._timeout, self._store)
        finally:
            dist.destroy_process_group(gloo)

    @contextlib.contextmanager
    def _pulsing(self) -> Iterator[None]:
        """A thread tells the others that this process is busy, until none of them is."""
        is_done, is_abandoned = threading.Event(), threading.Event()

        def pulse() -> None:
            while self.all_max(not is_done.wait(_PULSE_SECONDS))[0] and not is_abandoned.is_set():
                pass

        with ThreadPoolExecutor(1) as pool:
            pulses = pool.submit(pulse)
            try:
                yield
                is_done.set()
                pulses.result()
            finally:
                is_abandoned.set()

    @contextlib.contextmanager
    def working_on(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not _is_lost_contact(error):
                raise
            silent = self._store and silent_ranks(self._store, self.rank, self.world_size)
            whom = spell_ranks(silent) if silent else "another process"
            has_timed_out = any(each in str(error).lower() for each in _TIMEOUT_PHRASES)
            raise _lost(self.rank, whom, what, self._timeout if has_timed_out else None) from error


def _is_lost_contact(error: RuntimeError) -> bool:
    phrases = ("gloo/transport", _TIMEOUT_PHRASES[1])
    return isinstance(error, dist.DistError) or any(each in str(error).lower() for each in phrases)


def _lost(rank: int, whom: str, what: str, waited: float | None) -> LostRankError:
    how = "lost contact with" if waited is None else f"waited {waited:g} s for"
    cure = "" if waited is None else " If that was only slow, raise --rank-timeout."
    return LostRankError(
        f"Rank {rank} {how} {whom} during {what}. The same command goes on from the last "
        f"checkpoint, and torchrun's --max-restarts does that by itself.{cure}"
    )


@contextlib.contextmanager
def join_process_group(timeout: float | None = None) -> Iterator[ProcessGroup]:
    """Join the processes that torchrun started, or the caller's own process group."""
    is_ours = not dist.is_initialized()
    timeout = min(timeout or RANK_TIMEOUT, _LONGEST_TIMEOUT)
    limit, started = datetime.timedelta(seconds=timeout), time.monotonic()
    try:
        store = with_deadline(2 * timeout, lambda: _start_default_group(limit)) if is_ours else None
        gloo = dist.new_group(backend="gloo", timeout=limit)
    except (RuntimeError, TimeoutError) as error:
        if isinstance(error, RuntimeError) and not _is_lost_contact(error):
            raise
        whom = (isinstance(error, TimeoutError) and str(error)) or "another process"
        waited = timeout if time.monotonic() - started >= timeout else None
        raise _lost(int(os.environ.get("RANK", 0)), whom, "the start", waited) from error
    _calm_gloo_threads()
    group = GlooGroup(gloo, timeout, store)
    try:
        yield group
    except BaseException:
        # NCCL's orderly end waits for every rank, and even its abort has been seen to hang.
        with contextlib.suppress(TimeoutError):
            with_deadline(_SECONDS_TO_LEAVE, lambda: _abandon(None if is_ours else gloo))
        raise
    else:
        dist.destroy_process_group(None if is_ours else gloo)
    finally:
        # A traceback would keep gloo's threads alive, and one still at work aborts Python's exit.
        group._gloo = gloo = None


def _abandon(group: dist.ProcessGroup | None) -> None:
    if group is None and "nccl" in dist.get_backend():
        dist.distributed_c10d._abort_process_group()
    else:
        dist.destroy_process_group(group)


def _calm_gloo_threads() -> None:
    """When every core is busy, gloo's socket thread preempts the one that holds its lock, and then
    spins for a whole time slice. Linux lets no batch thread preempt, which saves 1.5 ms a call."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # A thread has ended, or the system does not allow it.
            if name.read_bytes() == b"gloo_tcp_loop\n":
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def _start_default_group(timeout: datetime.timedelta) -> Any:
    from torch.distributed.rendezvous import rendezvous

    store, rank, size = next(rendezvous("env://", timeout=timeout))
    store = fresh_store(store, rank, size, timeout.total_seconds())
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return store


def fresh_store(store: Store, rank: int, size: int, timeout: float) -> Store:
    """A part of `store` that only these processes have. Raises TimeoutError or DistError.

    torchrun's store still has the addresses of dead workers. Its count of restarts cannot tell the
    attempts apart, since each agent counts only the failures that it saw itself.
    """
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
