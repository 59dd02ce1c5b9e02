"""Lets requests take turns on the one thread that runs the model."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastweight._serve import limits
from fastweight._serve.limits import RequestError

Result = TypeVar("Result")
Work = Iterator[Result | None]
"""It yields None where it has no result yet, but can be paused or dropped."""

# Long enough for most line completions, and short enough that a long request hardly delays one.
_TURN_SECONDS = 0.02


class Scheduler:
    def __init__(self) -> None:
        # Requests never share a batch, so one cannot change the rounding of another's answer.
        self._thread = ThreadPoolExecutor(1, "model")
        self._places = asyncio.Semaphore(limits.RUNNING)
        self.is_stopping = False

    async def run(
        self,
        work: Work[Result],
        deliver: Callable[[list[Result]], None],
        is_abandoned: Callable[[], Awaitable[bool]],
    ) -> bool:
        """Whether the work was finished. `deliver` cannot wait, so a slow reader holds no place."""
        async with self._places:
            is_done = False
            while not (is_done or await is_abandoned()):
                if self.is_stopping:
                    raise RequestError("The server is stopping.", 503)
                turn = self._thread.submit(lambda: _take_turn(work))
                results, is_done = await asyncio.wrap_future(turn)
                if results:
                    deliver(results)
        return is_done


def _take_turn(work: Work[Result]) -> tuple[list[Result], bool]:
    results, deadline = [], time.monotonic() + _TURN_SECONDS
    for result in work:
        if result is not None:
            results.append(result)
        if time.monotonic() >= deadline:
            return results, False
    return results, True
