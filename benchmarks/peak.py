"""Training speed at fixed sizes, as a share of the processor's peak.

One size alone: python -m benchmarks.peak CORPUS SETTINGS_AS_JSON
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import fastweight
from benchmarks.bench import Bench
from benchmarks.commands import with_peak_memory
from benchmarks.page import Table, rounded


class Size(NamedTuple):
    d_model: int
    layers: int
    vocab_size: int
    batch_size: int
    window: int
    recall: str
    steps: int


# Near what the recipe picks for the standard library on two Zen 3 cores, then two for reference.
SIZES = {
    "10s": Size(64, 1, 1024, 8, 128, "corpus", 200),
    "60s": Size(64, 2, 2048, 16, 128, "corpus", 70),
    "10m": Size(128, 3, 4096, 32, 128, "corpus", 14),
    "60s-no-recall": Size(96, 2, 2048, 16, 128, "off", 60),
    "reference": Size(96, 2, 1024, 32, 64, "off", 100),
    "wide": Size(256, 4, 4096, 16, 128, "off", 12),
}


def peak_gflops() -> float:
    """Of a loop of float32 multiply-adds that touches no memory, on all of torch's threads."""
    import torch

    from fastweight._ops import kernels

    operations, sums = torch.zeros(1, dtype=torch.float64), torch.zeros(torch.get_num_threads())
    start = time.perf_counter()
    kernels.call("multiply_add_loop", 4 * 10**6, operations, sums)
    return 1e-9 * operations.item() / (time.perf_counter() - start)


def time_steps(corpus: Path, settings: dict) -> dict:
    """Steps and the bare loop take turns, so that a shared machine slows both alike."""
    seconds, peaks, ended = [], [], [time.perf_counter()]

    def after_step(record: dict) -> None:
        seconds.append(time.perf_counter() - ended[-1])
        peaks.append(peak_gflops())
        ended.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        (val := Path(folder, "val.txt")).write_text("import os\n")  # More would outlast the steps.
        fastweight.train(corpus, Path(folder, "run"), callbacks=[after_step], val=val, **settings)
    return {"seconds": statistics.median(seconds), "peak_gflops": statistics.median(peaks)}


def row_of(bench: Bench, size: Size) -> list[str]:
    settings = size._asdict() | {"precision": "fp32", "eval_every": 10**6, "max_tokens": 1 << 20}
    if bench.is_quick:
        settings["stop_after"] = 4
    result = with_peak_memory("-m", "benchmarks.peak", bench.library.train, json.dumps(settings))
    width = size.d_model
    weights = width * (size.layers * (13 * width + width // 16) + size.vocab_size)
    speed = size.batch_size * size.window / result["seconds"]
    gflops = 6e-9 * weights * speed
    return [
        f"{width}×{size.layers}",
        f"{size.vocab_size:,}",
        f"{size.batch_size}×{size.window}",
        size.recall,
        rounded(speed),
        rounded(gflops),
        f"{gflops / result['peak_gflops']:.0%}",
        rounded(result["peak_mib"]),
    ]


def measure(bench: Bench) -> Table:
    heading = [
        "Width×depth",
        "Vocabulary",
        "Batch",
        "Recall",
        "Tokens/s",
        "GFLOP/s",
        "Share",
        "MiB",
    ]
    return [heading, *(row_of(bench, size) for size in SIZES.values())]


if __name__ == "__main__":
    print(json.dumps(time_steps(Path(sys.argv[1]), json.loads(sys.argv[2]))))
