"""Training at the default sizes: as a share of the processor's peak, and beside a busy process."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import fastweight
from benchmarks.commands import FASTWEIGHT, python


class Size(NamedTuple):
    d_model: int
    layers: int
    vocab_size: int
    batch_size: int
    window: int
    recall: str
    steps: int

    def flags(self) -> list:
        pairs = ((f"--{name.replace('_', '-')}", value) for name, value in self._asdict().items())
        return [word for pair in pairs for word in pair]


# What the recipe picks for the standard library on two cores, and then two for reference.
SIZES = {
    "10 s": Size(64, 1, 1024, 8, 128, "corpus", 200),
    "60 s": Size(64, 2, 2048, 16, 128, "corpus", 70),
    "10 min": Size(128, 3, 4096, 32, 128, "corpus", 14),
    "10 s, no recall": Size(64, 2, 1024, 8, 128, "off", 160),
    "60 s, no recall": Size(96, 2, 2048, 16, 128, "off", 60),
    "10 min, no recall": Size(128, 3, 4096, 32, 128, "off", 14),
    "96×2": Size(96, 2, 1024, 32, 64, "off", 100),
    "256×4": Size(256, 4, 4096, 16, 128, "off", 12),
}
_THREAD_VARIABLES = ("OMP_", "GOMP_", "MKL_")
WITHOUT_PAUSES = ("--eval-every", 10**6, "--checkpoint-every", 10**6)


def peak_gflops() -> float:
    """Of a loop of float32 multiply-adds that touches no memory, on all of torch's threads."""
    import torch

    from fastweight._ops import kernels

    operations, sums = torch.zeros(1, dtype=torch.float64), torch.zeros(torch.get_num_threads())
    start = time.perf_counter()
    kernels.call("multiply_add_loop", 4 * 10**6, operations, sums)
    return 1e-9 * operations.item() / (time.perf_counter() - start)


def share_of_peak(corpus: Path, size: Size, precision: str) -> dict:
    """Steps and the bare loop take turns, so that a shared machine slows both alike."""
    seconds, peaks, ended = [], [], [time.perf_counter()]

    def after_step(record: dict) -> None:
        seconds.append(time.perf_counter() - ended[-1])
        peaks.append(peak_gflops())
        ended.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as run:
        settings = size._asdict() | {"precision": precision, "eval_every": 10**6}
        fastweight.train(corpus, run, callbacks=[after_step], max_tokens=1 << 20, **settings)
    d = size.d_model
    weights = d * (size.layers * (13 * d + d // 16) + size.vocab_size)
    speed = size.batch_size * size.window / statistics.median(seconds)
    gflops, peak = 6e-9 * weights * speed, statistics.median(peaks)
    return {"tokens_per_second": speed, "gflops": gflops, "peak": peak, "share": gflops / peak}


def measure_shares(corpus: Path) -> dict:
    from fastweight.optim import choose_precision

    return {
        f"{name}, {precision}": share_of_peak(corpus, size, precision)
        for precision in dict.fromkeys(["fp32", str(choose_precision("auto", "cpu"))])
        for name, size in SIZES.items()
    }


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield
        finally:
            busy.kill()


def default_over(other: dict[str, str], corpus: Path, flags: tuple, rounds: int) -> dict:
    """The speed with no variables set, as a share of that with `other`."""
    clean = {
        name: value for name, value in os.environ.items() if not name.startswith(_THREAD_VARIABLES)
    }

    def speed(variables: dict[str, str]) -> float:
        with tempfile.TemporaryDirectory() as run:
            command = (*FASTWEIGHT, "train", corpus, "--out", run, *flags, "--json")
            return python(*command, environment=clean | variables)["tokens_per_second"]

    shares = sorted(speed({}) / speed(other) for _ in range(rounds))
    return {"share": statistics.median(shares), "shares": shares}


def measure_sharing(corpus: Path, rounds: int = 5) -> dict:
    flags = (*SIZES["60 s"].flags(), *WITHOUT_PAUSES)
    with busy_process():
        busy = default_over({"OMP_NUM_THREADS": "1"}, corpus, flags, rounds)
    # GNU OpenMP's own default. Setting it also turns off the watch for contention.
    return {"busy": busy, "idle": default_over({"GOMP_SPINCOUNT": "300000"}, corpus, flags, rounds)}
