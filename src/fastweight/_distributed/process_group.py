"""The processes of a run. Outside torchrun there is one, and every method is trivial."""

import contextlib
import datetime
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fastweight._errors import FastweightError, InputError
from fastweight._ops.device import choose_device

Result = TypeVar("Result")

# Preparing a large corpus takes hours. A process that dies is noticed by its closed connection.
_LONG_WAIT = datetime.timedelta(days=7)
_GROUPS_JOINED = itertools.count()


class ProcessGroup:
    """Decisions travel over a gloo group of their own, so they never wait for a GPU."""

    def __init__(self, gloo: dist.ProcessGroup | None = None) -> None:
        self._gloo = gloo
        self.rank = 0 if gloo is None else dist.get_rank()
        self.world_size = 1 if gloo is None else dist.get_world_size()
        self.is_rank_zero = self.rank == 0

    def device(self, name: str) -> torch.device:
        device = choose_device(name)
        if self.world_size > 1 and device.type == "mps":
            raise InputError("Several processes cannot share an Apple GPU. Give --device cpu.")
        if device.type == "cuda":
            if self.world_size > 1 or device.index is None:
                device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
            torch.cuda.set_device(device)
        return device

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        if self._gloo is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, self._gloo)
        return tensor.tolist()

    def all_sum(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def all_max(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def on_all_ranks(self, work: Callable[[], Result]) -> Result:
        """Do `work` on every process. If it fails on one, it fails on all."""
        if self._gloo is None:
            return work()
        failure = None
        try:
            result = work()
        except FastweightError as error:
            failure = error
        failures: list[FastweightError | None] = [None] * self.world_size
        dist.all_gather_object(failures, failure, self._gloo)
        if failure := failure or next(filter(None, failures), None):
            raise failure
        return result

    def on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the first process while the others wait, and give all its result."""
        box: list[Any] = [self.on_all_ranks(work if self.is_rank_zero else lambda: None)]
        if self._gloo is not None:
            dist.broadcast_object_list(box, 0, self._gloo)
        return box[0]


@contextlib.contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Join the processes that torchrun started, or the caller's own process group."""
    is_ours = not (dist.is_available() and dist.is_initialized())
    if is_ours and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup()
        return
    if is_ours:
        from torch.distributed.rendezvous import rendezvous

        store, rank, size = next(rendezvous("env://"))
        # torchrun's store outlives its workers, and still has the addresses of the dead ones, and
        # those of this program's earlier groups.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"fastweight/{attempt}/{next(_GROUPS_JOINED)}"
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
            store=dist.PrefixStore(prefix, store),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
        )
    gloo = dist.new_group(backend="gloo", timeout=_LONG_WAIT)
    try:
        yield ProcessGroup(gloo)
    finally:
        dist.destroy_process_group(None if is_ours else gloo)
