"""How many threads a process should use. Torch heeds its affinity, but not its quota."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator

import psutil

from fastweight._plan.control_groups import cpu_quota

_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def usable_cores() -> int:
    """The physical cores, as far as this process's affinity and its container's quota allow."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, cpu_quota()]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    return math.ceil(min(limits))


@contextlib.contextmanager
def threads_within_quota() -> Iterator[None]:
    """For the code that first imports torch. A number that the user has set is left alone."""
    is_chosen = "torch" in sys.modules or os.environ.keys() & set(_COUNT_VARIABLES)
    if is_chosen or math.isinf(cpu_quota()):
        yield
        return
    os.environ.update(dict.fromkeys(_COUNT_VARIABLES, str(usable_cores())))
    try:
        yield
        if torch := sys.modules.get("torch"):
            torch.get_num_threads()  # MKL reads its variable at the first call.
    finally:
        for name in _COUNT_VARIABLES:  # Other programs that this one starts make their own choice.
            os.environ.pop(name, None)
