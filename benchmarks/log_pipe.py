"""How fast `score --log` follows a pipe, how soon it answers a lone line, and in what memory."""

import itertools
import random
import re
import string
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import fastweight
from benchmarks.bench import QUICK_STEPS, Bench
from benchmarks.commands import FASTWEIGHT
from benchmarks.logs import halves, read_lines
from benchmarks.page import Table, by_column, rounded

_ID = re.compile(r"\d{4,}")


def word(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=7))


def with_new_ids(lines: list[str], rng: random.Random) -> Iterator[str]:
    for line in itertools.cycle(lines):
        yield _ID.sub(lambda found: "".join(rng.choices(string.digits, k=len(found[0]))), line)


def incident(rng: random.Random) -> Iterator[str]:
    """Its ids have no digits, so only its own lines can show that they vary."""
    while True:
        yield f"Jul 9 10:00:00 host app[7]: payment refused for {word(rng)} in shop {word(rng)}"


def follow(run: Path, log: Path, lines: int) -> dict[str, object]:
    """The clock starts at the first answer, so loading is not counted."""
    with (
        subprocess.Popen(["cat", log], stdout=subprocess.PIPE) as writer,
        subprocess.Popen(_command(run), stdin=writer.stdout, stdout=subprocess.PIPE) as scorer,
    ):
        scorer.stdout.readline()
        start, sizes = time.perf_counter(), []
        for number, _ in enumerate(scorer.stdout, 2):
            if number in (lines // 10, lines - lines // 20):
                sizes.append(psutil.Process(scorer.pid).memory_info().rss >> 20)
            if number == lines:
                seconds = time.perf_counter() - start
    return {
        "Lines a second": rounded(lines / seconds),
        "MiB after a tenth, and near the end": f"{sizes[0]}, {sizes[1]}",
    }


def slowest_answer(run: Path, lines: list[str]) -> str:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(_command(run), **pipes) as scorer:
        waits = []
        for line in ["", *lines]:
            time.sleep(0.02)
            start = time.perf_counter()
            print(line, file=scorer.stdin, flush=True)
            scorer.stdout.readline()
            waits.append(time.perf_counter() - start)
    return f"{1000 * max(waits[1:]):.0f} ms"


def _command(run: Path) -> list[object]:
    flags = ("--log", "--jsonl", "--fail-above", "p99")
    return [sys.executable, *FASTWEIGHT, "score", run, "-", *flags]


def measure(bench: Bench) -> Table:
    """On the Mac's log, which has the most kinds, and the most new ones."""
    normal, watched = halves(read_lines(bench.logs / "Mac.log"))
    run, log, rng = bench.work / "mac", bench.work / "mac.log", random.Random(0)
    log.write_text("".join(f"{line}\n" for line in normal), encoding="utf-8")
    fastweight.train(log, run, **({"stop_after": QUICK_STEPS} if bench.is_quick else {}))
    count, columns = bench.scaled(1_000_000, 20_000), {}
    for name, lines in (("New ids", with_new_ids(watched, rng)), ("An incident", incident(rng))):
        lone = slowest_answer(run, list(itertools.islice(lines, bench.scaled(500, 20))))
        with log.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in itertools.islice(lines, count))
        columns[name] = follow(run, log, count) | {"The slowest lone line": lone}
    return by_column("", columns)
