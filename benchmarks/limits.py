"""Whether `--time` and `--memory-budget` hold on awkward input, and brief lives get a run done."""

import contextlib
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.commands import FASTWEIGHT, fastweight, with_peak_memory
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
                result = fastweight("train", *arguments, "--out", run, "--time", seconds)
            results[f"{name}, {seconds} s"] = {
                "took": round(result["wall_seconds"], 1),
                "steps": result["step"],
                "warned": bool(warnings_in(result)),
            }
    return results


def measure_memory(code: Path, scratch: Path) -> dict:
    words, results = random_words(scratch / "words.txt", 21_000_000), {}
    cases = {
        "random words, 360": (words, 360, "--recall", "off"),
        "random words, vocabulary 32,768, 600": (
            words,
            600,
            "--recall",
            "off",
            "--vocab-size",
            32768,
        ),
        "random words, recall, 1200": (words, 1200),
        "code, 360": (code, 360, "--recall", "off"),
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
    command = ("train", code, "--val", excerpt(code, scratch / "val.txt", 2_800_000))
    command += ("--steps", steps, "--out")
    unbroken = fastweight(*command, scratch / "straight")["wall_seconds"]
    arguments = [sys.executable, *FASTWEIGHT, *map(str, command), scratch / "broken"]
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


def measure(plays: Path, code: Path) -> dict:
    with tempfile.TemporaryDirectory() as name:
        return {
            "time": measure_time(plays, code, Path(name)),
            "peak_mib": measure_memory(code, Path(name)),
            "brief_lives": measure_brief_lives(code, Path(name)),
        }
