"""How many threads a process should use, and how they wait. Torch reads both as it loads."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator

import psutil

from fastweight._plan.control_groups import cpu_quota

# GNU OpenMP's own 300,000 rounds last for milliseconds, and keep a core from the thread that is
# waited for. These are enough to bridge the Python between two operations.
_SPINS_BEFORE_SLEEPING = 1000
_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def usable_cores() -> int:
    """The physical cores, as far as this process's affinity and its container's quota allow."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, cpu_quota()]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    return math.ceil(min(limits))


@contextlib.contextmanager
def sharing_the_processor() -> Iterator[None]:
    """For the code that first imports torch. What the user's environment sets is left alone."""
    added = {}
    if "torch" not in sys.modules:
        if not os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}:
            added["GOMP_SPINCOUNT"] = str(_SPINS_BEFORE_SLEEPING)
        if not os.environ.keys() & set(_COUNT_VARIABLES) and math.isfinite(cpu_quota()):
            added = added | dict.fromkeys(_COUNT_VARIABLES, str(usable_cores()))
    os.environ.update(added)
    try:
        yield
    finally:
        if added and (torch := sys.modules.get("torch")):
            torch.get_num_threads()  # MKL reads its variable at the first call.
        for name in added:  # Other programs that this one starts make their own choice.
            os.environ.pop(name, None)
