"""What recall costs: speed beside the same network without it, and memory on a huge corpus."""

import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import fastweight
from benchmarks.commands import FASTWEIGHT
from benchmarks.commands import fastweight as command
from benchmarks.corpora import read_texts
from benchmarks.generation import ours, rate
from benchmarks.prepare import standard_library, write_folder

ROUNDS, WARM_UP_STEPS, TIMED_STEPS = 15, 4, 12
LENGTHS = {"10 s": ("--time", "10s"), "60 s": ("--time", "60s"), "no length": ()}


def kept_share(with_recall: Callable[[], float], without: Callable[[], float]) -> dict:
    """The two speeds are measured in turn."""
    pairs = [(with_recall(), without()) for _ in range(ROUNDS)]
    on, off = map(statistics.median, zip(*pairs, strict=True))
    return {"on": on, "off": off, "kept": statistics.median(a / b for a, b in pairs)}


def training_speed(run: Path) -> float:
    """Over a few more steps of a paused run."""
    done = (run / "metrics.jsonl").read_text().count("\n")
    ends, step = [], done + WARM_UP_STEPS + TIMED_STEPS + 1
    fastweight.train(
        out=run,
        stop_after=step,
        callbacks=[lambda x: ends.append((time.perf_counter(), x["tokens"]))],
    )
    pairs = itertools.pairwise(ends[WARM_UP_STEPS - 1 : -1])
    return statistics.median((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairs)


def measure_training(corpus: Path, length: tuple) -> dict:
    """With the model and the batch that the default recipe picks for this length."""
    with tempfile.TemporaryDirectory() as folder:
        planned, on, off = (Path(folder, name) for name in ("planned", "corpus", "off"))
        command("train", corpus, "--out", planned, *length, "--stop-after", 1)
        plan = json.loads((planned / "fastweight-run.json").read_text())["plan"]
        settings = {name: plan["shape"][name] for name in ("d_model", "layers", "vocab_size")}
        settings |= {name: plan[name] for name in ("window", "batch_size", "dropout")}
        (test := Path(folder, "val.txt")).write_text("Each pause evaluates, so this is short.")
        for run in (on, off):
            fastweight.train(
                corpus, run, recall=run.name, steps=10**4, stop_after=1, val=test, **settings
            )
        return settings | kept_share(lambda: training_speed(on), lambda: training_speed(off))


def measure_use(run: Path, test: Path) -> dict:
    text = "".join(read_texts(test))[:100_000]
    with tempfile.TemporaryDirectory() as folder:
        fastweight.train(test, folder, init_from=run, recall="off", steps=1)
        models = fastweight.load(run), fastweight.load(folder)

    def scoring(model: fastweight.Model) -> float:
        start = time.perf_counter()
        return model.evaluate(text=text).tokens / (time.perf_counter() - start)

    def lines(model: fastweight.Model) -> float:
        start = time.perf_counter()
        return sum(line.bytes for line in model.score(text=text)) / (time.perf_counter() - start)

    def generation(model: fastweight.Model) -> float:
        return rate(lambda: ours(model, text[:3000]))

    return {
        speed.__name__: kept_share(*(lambda m=model, speed=speed: speed(m) for model in models))
        for speed in (scoring, lines, generation)
    }


def measure_speed(runs: dict[str, tuple[Path, Path, Path]]) -> dict:
    return {
        name: {
            "training": {label: measure_training(train, x) for label, x in LENGTHS.items()},
            **measure_use(run, test),
        }
        for name, (run, train, test) in runs.items()
    }


def with_peak_of_own_memory(*arguments: object) -> dict:
    """Resident memory, less the pages of mapped files, which the system can drop. Linux only."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *FASTWEIGHT, *map(str, arguments)])
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return {"seconds": time.perf_counter() - start, "peak_mib": peak / 2**20}


def measure_gigabyte() -> dict:
    with tempfile.TemporaryDirectory() as folder:
        corpus, run = (
            write_folder(Path(folder, "corpus"), standard_library(), 10**9),
            Path(folder, "run"),
        )
        prepared = with_peak_of_own_memory("prepare", corpus, "--out", run)
        shutil.rmtree(corpus)
        return {
            "prepare": prepared,
            "train": with_peak_of_own_memory("train", "--out", run, "--stop-after", 100),
        }
