"""Running the command line as a user would, and timing it."""

import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

FASTWEIGHT = ("-m", "fastweight")
Result = TypeVar("Result")


def python(*arguments: object) -> dict:
    """Run a program that prints one JSON object, and add its wall clock and its stderr to that."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    # A few steps of a large model may not beat guessing, and their time and memory still count.
    if done.returncode and '"stop_reason": "diverged"' not in done.stdout:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout) | {"wall_seconds": seconds, "stderr": done.stderr}


def command(*arguments: object) -> dict:
    return python(*FASTWEIGHT, *arguments, "--json")


# A child starts with its parent's peak, so the parent that asks for it must be a small one.
_WITH_PEAK = """
import json, resource, subprocess, sys
result = json.loads(subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.PIPE).stdout)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps(result | {"peak_mib": peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)}))
"""


def with_peak_memory(*arguments: object) -> dict:
    return python("-c", _WITH_PEAK, *arguments)


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
