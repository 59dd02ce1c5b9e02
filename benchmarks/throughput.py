"""Tokens per second: with a long window, and on two processes."""

import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.commands import FASTWEIGHT, python, torchrun, with_peak_memory

SHAPE = (
    "--d-model",
    256,
    "--layers",
    4,
    "--vocab-size",
    4096,
    "--recall",
    "off",
    "--eval-every",
    10**6,
)


def measure_windows(corpus: Path, steps: int = 12) -> dict:
    """Each step is 8,192 tokens, all held at once."""
    results = {}
    for name, mixer, window in (
        ("ttt 128", "delta", 128),
        ("ttt 8192", "delta", 8192),
        ("attention 8192", "attention", 8192),
    ):
        batch = (
            "--window",
            window,
            "--batch-size",
            8192 // window,
            "--micro-batch",
            8192 // window,
        )
        run_flags = ("--mixer", mixer, "--steps", steps if mixer == "delta" else steps // 3)
        with tempfile.TemporaryDirectory() as run:
            Path(run, "val").write_text("import os\n")
            out = ("--out", Path(run, "run"), "--val", Path(run, "val"), "--max-tokens", 8192 * 16)
            result = with_peak_memory(
                *FASTWEIGHT, "train", corpus, *out, *SHAPE, *batch, *run_flags, "--json"
            )
        results[name] = {key: result[key] for key in ("tokens_per_second", "peak_mib")}
    short, long, attention = results.values()
    return results | {
        "cost_ratio": short["tokens_per_second"] / long["tokens_per_second"],
        "memory_ratio": long["peak_mib"] / short["peak_mib"],
        "speed_up_over_attention": long["tokens_per_second"] / attention["tokens_per_second"],
    }


def compare_processes(corpus: Path, flags: tuple, rounds: int) -> dict:
    """The same command on two ranks, and as two unrelated runs side by side, with a thread each."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}

    def speed(launcher: tuple) -> float:
        with tempfile.TemporaryDirectory() as run:
            command = (*launcher, *FASTWEIGHT, "train", corpus, "--out", run, *flags, "--json")
            return python(*command, environment=environment)["tokens_per_second"]

    with ThreadPoolExecutor(2) as pool:
        runs = [
            {"two": speed(torchrun(2)), "unrelated": sum(pool.map(speed, [(), ()]))}
            for _ in range(rounds)
        ]
    shares = sorted(run["two"] / run["unrelated"] for run in runs)
    return {"tokens_per_second": runs, "shares": shares, "share": statistics.median(shares)}


def measure_processes(corpus: Path, rounds: int = 3) -> dict:
    text = ("--max-tokens", 200_000, "--checkpoint-every", 10**6)
    small = ("--d-model", 96, "--layers", 2, "--window", 64, "--vocab-size", 2048, "--steps", 150)
    small += ("--eval-every", 10**6)
    return {
        name: compare_processes(corpus, (*shape, "--batch-size", 32, *text), rounds)
        for name, shape in (("256×4", (*SHAPE, "--steps", 30)), ("96×2", small))
    }
