"""Keeping `--time` and `--memory-budget` while the text is prepared, or saying that they won't be.

The costs were measured on prose, code, Chinese and random words. The times are for a fast core.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

import psutil

from fastweight._config import Settings
from fastweight._plan.control_groups import free_memory
from fastweight._plan.threads import usable_cores
from fastweight._progress import log
from fastweight._recall.spec import RecallSpec
from fastweight._tokens.cache_builder import SampleLimit
from fastweight._tokens.token_limit import Allowance

_MIB = 1 << 20  # Nothing here comes from `footprint`, which would make `prepare` import torch.
_MEMORY_PER_WORD_BYTE, _TRAINER_MEMORY = 160, 24 * _MIB
_ENCODING_MEMORY = 88 * _MIB
# The process's size varies a little from one start to the next, and the tokenizer should not. So
# it counts as this much, which is well above that of the command with a CPU build of torch.
_USUAL_MEMORY, _MEMORY_ROUNDING = 288 * _MIB, 96 * _MIB
_SECONDS_PER_WORD_BYTE, _SECONDS_PER_SAMPLE_BYTE = 2e-6, 0.2e-6
_SHARE_FOR_THE_TOKENIZER, _SECONDS_TO_PLAN_AND_CLOSE = 0.1, 2
_SHARE_FOR_THE_INDEX = 0.25  # Of the memory.
_INDEXING_BESIDE_ENCODING = 0.35  # In time, for each core that encodes.
_LEAST_SAMPLE = SampleLimit(text_bytes=2 * _MIB, word_bytes=1 << 17)
_READ_BYTES_PER_SECOND, _ENCODED_BYTES_PER_CORE_SECOND = 150e6, 4e6
_FLOPS_PER_CORE_SECOND, _MOST_USEFUL_CORES = 6e10, 16
_MOST_SHARE_FOR_STARTING = 0.75
_PREPARE_FIRST = "Allow more time, or run `fastweight prepare` first."


def time_left(seconds: float, started: float) -> float:
    """To plan for. A run that starts late still gets a model, since it may be extended."""
    return max(seconds - (time.monotonic() - started), seconds / 4)


def usual_cpu_work(seconds: float) -> float:
    """The training FLOPs that recent cores do in this time. It is near enough to choose tokens by,
    for the vocabulary grows only as its fourth root."""
    return seconds * _FLOPS_PER_CORE_SECOND * min(usable_cores(), _MOST_USEFUL_CORES)


def sample_limit(settings: Settings, device_type: str) -> SampleLimit | None:
    text_bytes = word_bytes = math.inf
    if settings.time is not None:
        seconds = _SHARE_FOR_THE_TOKENIZER * settings.time
        text_bytes = seconds / _SECONDS_PER_SAMPLE_BYTE
        word_bytes = seconds / _SECONDS_PER_WORD_BYTE
    if settings.memory_budget is not None and device_type == "cpu":
        held = psutil.Process().memory_info().rss
        assumed = max(_USUAL_MEMORY, math.ceil(held / _MEMORY_ROUNDING) * _MEMORY_ROUNDING)
        room = settings.memory_budget - _TRAINER_MEMORY
        if settings.memory_budget - held >= _ENCODING_MEMORY:
            word_bytes = min(word_bytes, (room - assumed) / _MEMORY_PER_WORD_BYTE)
        else:  # Training is unlikely to fit either, and is then refused with the least that would.
            log.warning(
                "--memory-budget cannot be kept if the text has to be tokenized. That takes up to "
                f"{_ENCODING_MEMORY >> 20}MiB, and the process holds {held >> 20}MiB already."
            )
    if math.isinf(word_bytes):
        return None
    wanted = (round(min(limit, 1 << 40)) for limit in (text_bytes, word_bytes))
    return SampleLimit(*map(max, wanted, _LEAST_SAMPLE))


def token_allowance(settings: Settings, started: float, recalled: RecallSpec | None) -> Allowance:
    """Encoding and indexing get half of the time. On 100 MB of code, less did worse."""
    assert settings.time is not None
    room = _SHARE_FOR_THE_INDEX * ((settings.memory_budget or free_memory()) - _USUAL_MEMORY)
    most = min(recalled.most_indexed, round(room / recalled.index_bytes)) if recalled else 0
    indexing = _INDEXING_BESIDE_ENCODING * usable_cores()
    deadline = started + settings.time - _SECONDS_TO_PLAN_AND_CLOSE
    return Allowance(settings.time, deadline, 0.5 / (1 + indexing), most)


def warn_if_too_much_text(seconds: float | None, training_bytes: int, val_bytes: int) -> None:
    """All of the text is read, and all of --val is tokenized, however short the run."""
    encoding_rate = _ENCODED_BYTES_PER_CORE_SECOND * usable_cores()
    needed = (training_bytes + val_bytes) / _READ_BYTES_PER_SECOND + val_bytes / encoding_rate
    if seconds is not None and needed > _MOST_SHARE_FOR_STARTING * seconds:
        log.warning(
            f"Preparing {(training_bytes + val_bytes) / 1e6:,.0f} MB of text takes {needed:.1f} s "
            f"or more, so a --time of {seconds:g} s is unlikely to be kept. {_PREPARE_FIRST}"
        )


@contextlib.contextmanager
def warning_if_late(seconds: float | None, started: float) -> Iterator[None]:
    """For what no estimate foresaw. It speaks before the time is up, and not afterwards."""
    if seconds is None:
        yield
        return
    message = (
        f"Starting and preparing the text have taken {_MOST_SHARE_FOR_STARTING:.0%} or more of the "
        f"{seconds:g} s, which leaves little for training and may not be kept. {_PREPARE_FIRST}"
    )
    delay = started + _MOST_SHARE_FOR_STARTING * seconds - time.monotonic()
    timer = threading.Timer(min(delay, threading.TIMEOUT_MAX), log.warning, ["%s", message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
