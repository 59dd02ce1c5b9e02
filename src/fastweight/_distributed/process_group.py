"""The processes of a run, as the trainer sees them."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


class ProcessGroup:
    """A lone process, which needs no torch. `GlooGroup` is for several."""

    rank, world_size = 0, 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_sum(self, *values: float) -> list[float]:
        return list(values)

    def all_max(self, *values: float) -> list[float]:
        return list(values)

    def on_all_ranks(self, work: Callable[[], Result], *, is_slow: bool = False) -> Result:
        """Do `work` on every process. If it fails on one, it fails on all.

        Work that `is_slow` may take any time while all are alive, and must not use the group.
        """
        return work()

    def on_rank_zero(self, work: Callable[[], Result], *, is_slow: bool = False) -> Result:
        """Do `work` on the first process while the others wait, and give all its result."""
        return work()

    def duplicate(self) -> contextlib.AbstractContextManager["ProcessGroup"]:
        """The same processes, for another thread."""
        return contextlib.nullcontext(self)

    def working_on(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Turns a wait for another process that fails within this into one message."""
        return contextlib.nullcontext()
