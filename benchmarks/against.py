"""Compares this checkout with another: are the losses equal, and what is the ratio of the speeds?

The two take turns, so that a shared machine slows both alike. It fails if any losses differ.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.bench import BASE
from benchmarks.corpora import prose
from benchmarks.peak import SIZES

WORKER = Path(__file__).with_name("against_worker.py")
COMPARED_STEPS = 50
HYBRID, AXIOM = {"mixer": "delta,attention"}, {"arch": "axiom"}
TRAININGS = {
    "default": SIZES["60s"]._asdict() | {"steps": 30},
    "hybrid": SIZES["60s"]._asdict() | HYBRID | {"steps": 20},
    "axiom": AXIOM | {"d_model": 64, "layers": 2, "batch_size": 4, "steps": 80},
    **{name: size._asdict() for name, size in SIZES.items()},
}
WITHOUT_PAUSES = {"eval_every": 10**6, "checkpoint_every": 10**6}
USES = ("eval", "score", "suggest", "generate")
USUAL_PARTS = ("losses", "default", "hybrid", "axiom", "eval", "score", "suggest")
TIMED_CHARACTERS, USED_CHARACTERS = 200_000, 60_000

Worker = Callable[..., object]


@contextlib.contextmanager
def worker(interpreter: str) -> Iterator[Worker]:
    """One process does all of a checkout's tasks, so that no time goes on importing torch again."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([interpreter, "-P", WORKER], **pipes) as process:

        def ask(*task: object) -> object:
            print(json.dumps(task, default=str), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                sys.exit(f"The task {task[0]} failed under {interpreter}.")
            return json.loads(answer)

        yield ask


def losses_agree(workers: list[Worker], corpus: Path, base: str) -> bool:
    """Each run has the default length and recipe, and is paused early."""
    runs, agree = {"default": {}, "hybrid": HYBRID, "base": {"base": base}, "axiom": AXIOM}, True
    for name, settings in runs.items():
        paused = settings | {"stop_after": COMPARED_STEPS}
        ours, theirs = (ask("losses", corpus, paused) for ask in workers)
        gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
        if differing := [step for step, gap in enumerate(gaps, 1) if gap != 0]:
            print(f"losses, {name}: DIFFER from step {differing[0]}, by up to {max(gaps):.2g}")
            agree = False
        else:
            print(f"losses, {name}: all {len(ours)} are equal, from {ours[0]} to {ours[-1]}")
    return agree


def compare_speeds(workers: list[Worker], task: tuple, pairs: int) -> str:
    speeds = {ask: [] for ask in workers}
    for pair in range(1 + pairs):
        for ask in workers if pair % 2 else reversed(workers):
            speeds[ask].append(ask(*task))
    ours, theirs = (each[1:] for each in speeds.values())  # The first pair only warms up.
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ours) / statistics.median(theirs)
    return f"{ratio:.3f} of the other's speed; pairs from {min(ratios):.2f} to {max(ratios):.2f}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("other", help="the other checkout's Python, such as old/.venv/bin/python")
    parser.add_argument("shakespeare", type=Path, help="a folder with train.txt and val.txt")
    parser.add_argument("--base", default=BASE, help="for the losses; a tiny one is much faster")
    parser.add_argument(
        "--only", nargs="+", choices=["losses", *TRAININGS, *USES], default=USUAL_PARTS
    )
    parser.add_argument("--precision", default="fp32", help="of the timed trainings")
    parser.add_argument("--pairs", type=int, default=9)
    options = parser.parse_args()
    if options.pairs < 1:
        parser.error("--pairs must be at least 1")
    return options


def main() -> None:
    options, agree = parse_options(), True
    plays = prose("Plays", options.shakespeare)
    text = plays.held_out.read_text(encoding="utf-8")[:USED_CHARACTERS]
    with (
        tempfile.TemporaryDirectory() as work,
        worker(sys.executable) as ours,
        worker(options.other) as theirs,
    ):
        print(f"{ours('source')} against {theirs('source')}")
        # Timed runs get little text, so that preparing and validating take little of their time.
        excerpt, val, run = (Path(work, name) for name in ("train.txt", "val.txt", "run"))
        excerpt.write_text(plays.train.read_text(encoding="utf-8")[:TIMED_CHARACTERS], "utf-8")
        val.write_text("A few words.\n")
        if set(USES).intersection(options.only):  # The other may be too old to open a run of ours.
            theirs("train", plays.train, run, SIZES["60s"]._asdict())
        for part in options.only:
            if part == "losses":
                agree = losses_agree([ours, theirs], plays.train, options.base)
                continue
            if part in USES:
                task = ("speed_of_use", part, run, text)
            else:
                settings = TRAININGS[part] | WITHOUT_PAUSES | {"val": [val], "dropout": 0.0}
                settings["precision"] = options.precision
                task = ("training_speed", excerpt, settings)
            print(f"{part}: {compare_speeds([ours, theirs], task, options.pairs)}", flush=True)
    sys.exit(not agree)


if __name__ == "__main__":
    main()
