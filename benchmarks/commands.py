"""Running the command line as a user would, and timing it."""

import json
import os
import subprocess
import sys
import time

FASTWEIGHT = ("-m", "fastweight")
if sys.platform == "linux":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def torchrun(processes: int) -> tuple:
    """Python's arguments that start a module on several processes of this machine."""
    address = ("--master-addr", "127.0.0.1")
    return ("-m", "torch.distributed.run", *address, "--nproc-per-node", processes)


def python(
    *arguments: object, environment: dict[str, str] | None = None, interpreter: str = sys.executable
) -> dict:
    """Run a program that prints one JSON object, and add its wall clock and its stderr to that."""
    start = time.perf_counter()
    command = [interpreter, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    seconds = time.perf_counter() - start
    # A few steps of a large model may not beat guessing, and their time and memory still count.
    if done.returncode and '"stop_reason": "diverged"' not in done.stdout:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout) | {"wall_seconds": seconds, "stderr": done.stderr}


def fastweight(*arguments: object) -> dict:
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
