"""Whether limits of time and memory hold on awkward input, and brief lives get a run done."""

import argparse
import contextlib
import functools
import itertools
import json
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.commands import FASTWEIGHT, command, with_peak_memory
from benchmarks.corpora import read_texts, standard_library
from benchmarks.soak import differences, outcome

LIFE_SECONDS = 10


def random_words(path: Path, size: int) -> Path:
    rng = random.Random(size)
    with path.open("w") as file:
        while file.tell() < size:
            words = (
                "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(12)
            )
            file.write(" ".join(words) + "\n")
    return path


def excerpt(folder: Path, path: Path, size: int) -> Path:
    """Upper case, so that none of it is dropped for being in the training text too."""
    text = b"".join(file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file())
    path.write_text(text[:size].decode(errors="ignore").upper(), "utf-8")
    return path


def warnings_in(result: dict) -> list[str]:
    return [line for line in result["stderr"].splitlines() if "--time" in line and "warn" in line]


def measure_time(plays: Path, code: Path, scratch: Path) -> dict:
    val = excerpt(code, scratch / "val.txt", 2_800_000)
    cases = {
        "plays": (plays,),
        "plays, 2.8 MB of --val": (plays, "--val", val),
        "code": (code,),
        "code, vocabulary 32,768": (code, "--vocab-size", 32768),
        "21 MB of random words": (random_words(scratch / "words.txt", 21_000_000),),
        "plays, width 1024, depth 12": (plays, "--d-model", 1024, "--layers", 12),
    }
    results = {}
    for seconds in (8, 30):
        for name, arguments in cases.items():
            with tempfile.TemporaryDirectory() as run:
                result = command("train", *arguments, "--out", run, "--time", seconds)
            results[f"{name}, {seconds} s"] = {
                "took": round(result["wall_seconds"], 1),
                "steps": result["step"],
                "warned": bool(warnings_in(result)),
            }
    return results


def measure_budgets(code: Path, scratch: Path) -> dict:
    words, results = random_words(scratch / "words.txt", 21_000_000), {}
    cases = {
        "random words, 400": (words, 400, "--recall", "off"),
        "random words, vocabulary 32,768, 600": (
            words,
            600,
            "--recall",
            "off",
            "--vocab-size",
            32768,
        ),
        "random words, recall, 1200": (words, 1200),
        "code, 400": (code, 400, "--recall", "off"),
    }
    for name, (text, budget, *flags) in cases.items():
        with tempfile.TemporaryDirectory() as run:
            flags += ["--memory-budget", f"{budget}MiB", "--steps", 30, "--json"]
            try:
                result = with_peak_memory(*FASTWEIGHT, "train", text, "--out", run, *flags)
                results[name] = round(result["peak_mib"])
            except RuntimeError as error:
                results[name] = next(x for x in str(error).splitlines() if x.startswith("error: "))
    return results


def measure_brief_lives(code: Path, scratch: Path, steps: int = 300) -> dict:
    """With default checkpoints, and an evaluation that is longer than a life."""
    train = ("train", code, "--val", excerpt(code, scratch / "val.txt", 2_800_000))
    train += ("--steps", steps, "--out")
    unbroken = command(*train, scratch / "straight")["wall_seconds"]
    arguments = [sys.executable, *FASTWEIGHT, *map(str, train), scratch / "broken"]
    started = time.monotonic()
    for kills in range(60):
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(arguments, timeout=LIFE_SECONDS, capture_output=True, check=True)
            return {
                "kills": kills,
                "seconds": round(time.monotonic() - started),
                "unbroken_seconds": round(unbroken),
                "differences": differences(*(outcome(scratch / x) for x in ("straight", "broken"))),
            }
    raise RuntimeError("The run does not finish.")


def measure_estimates(code: Path, scratch: Path) -> dict:
    """The peak that `train` foretells, and the real one, with evaluations and saves."""
    (val := scratch / "short-val.txt").write_text("import os\n" * 500)
    flags = ("--val", val, "--max-tokens", 3_000_000, "--steps", 7, "--json")
    flags += ("--eval-every", 3, "--checkpoint-every", 3)
    results = {}
    for width, depth, batch in ((64, 2, 16), (128, 3, 32), (256, 4, 32), (384, 6, 16), (512, 8, 8)):
        size = ("--d-model", width, "--layers", depth, "--batch-size", batch)
        with tempfile.TemporaryDirectory() as run:
            result = with_peak_memory(*FASTWEIGHT, "train", code, "--out", run, *size, *flags)
        results[f"{width}x{depth}"] = {
            "estimated_mib": int(re.search(r"about (\d+)MiB at the peak", result["stderr"])[1]),
            "measured_mib": round(result["peak_mib"]),
        }
    return results


def with_peak_of_own_memory(*arguments: object) -> dict:
    """Resident memory, less the pages of mapped files, which the system can drop. Linux only."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *FASTWEIGHT, *map(str, arguments)], stdout=sys.stderr)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return {"seconds": round(time.perf_counter() - start), "peak_mib": peak >> 20}


def measure_gigabyte(code: Path, scratch: Path, size: int = 10**9) -> dict:
    """The code is repeated, each copy with its own first line so that none is a duplicate."""
    corpus, run = scratch / "gigabyte", scratch / "gigabyte-run"
    corpus.mkdir()
    for number, text in enumerate(itertools.cycle(read_texts(code))):
        size -= (corpus / f"{number:06}.py").write_bytes(f"# {number}\n{text}".encode())
        if size <= 0:
            break
    return {
        "prepare": with_peak_of_own_memory("prepare", corpus, "--out", run),
        "train": with_peak_of_own_memory("train", "--out", run, "--stop-after", 100),
    }


def main() -> None:
    parts = ("time", "budgets", "estimates", "lives", "gigabyte")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("shakespeare", type=Path, help="a folder with train.txt")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    measures = {
        "time": functools.partial(measure_time, options.shakespeare / "train.txt"),
        "budgets": measure_budgets,
        "estimates": measure_estimates,
        "lives": measure_brief_lives,
        "gigabyte": measure_gigabyte,
    }
    for part in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            code = standard_library(Path(scratch)).train
            print(part, json.dumps(measures[part](code, Path(scratch)), indent=2), flush=True)


if __name__ == "__main__":
    main()
