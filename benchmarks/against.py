"""The speed of this checkout as a multiple of another's, from commands that take turns."""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import FASTWEIGHT, fastweight, python
from benchmarks.corpora import require_split
from benchmarks.speed import SIZES, WITHOUT_PAUSES, Size

LARGE = Size(512, 8, 4096, 8, 256, "off", 2)
AXIOM = ["--arch", "axiom", "--d-model", 64, "--layers", 2, "--batch-size", 4, "--steps", 80]
_TIMED = """
import json, sys, time, fastweight
model, text = fastweight.load(sys.argv[1]), open(sys.argv[2], encoding="utf-8").read()
start = time.perf_counter()
{}
print(json.dumps({{"tokens_per_second": 1 / (time.perf_counter() - start)}}))
"""
# Both do the same work, so their tokens need not be counted.
USES = {
    "eval": _TIMED.format("model.evaluate(text=text)"),
    "generate": _TIMED.format("model.generate('A', max_tokens=8000, seed=0)"),
}


def use_speed(name: str, run: str, text: Path, interpreter: str) -> float:
    return python("-c", USES[name], run, text, interpreter=interpreter)["tokens_per_second"]


@functools.cache
def has_recall(interpreter: str) -> bool:
    return b"--recall" in subprocess.check_output([interpreter, *FASTWEIGHT, "train", "--help"])


def training_speed(corpus: Path, flags: list, interpreter: str) -> float:
    if "off" in flags and not has_recall(interpreter):  # Then it has no flag to turn it off.
        place = flags.index("--recall")
        flags = flags[:place] + flags[place + 2 :]
    with tempfile.TemporaryDirectory() as run:
        Path(run, "val").write_text("A few words.\n")  # More would take longer than the steps.
        paths = (corpus, "--out", Path(run, "run"), "--val", Path(run, "val"))
        options = (*flags, *WITHOUT_PAUSES, "--precision", "fp32", "--json")
        command = (*FASTWEIGHT, "train", *paths, *options)
        return python(*command, interpreter=interpreter)["tokens_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument(
        "other", help="the Python of another checkout, such as old/.venv/bin/python"
    )
    parser.add_argument("shakespeare", type=Path, help="a folder with train.txt and val.txt")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run just these parts")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    require_split(parser, options.shakespeare)
    train, val = options.shakespeare / "train.txt", options.shakespeare / "val.txt"

    trainings = {name: size.flags() for name, size in (SIZES | {"512×8": LARGE}).items()}
    names = [*trainings, "axiom", *USES]
    if unknown := set(options.only or ()) - set(names):
        parser.error(f"no part {', '.join(unknown)}; there are {', '.join(names)}")
    with tempfile.TemporaryDirectory() as run:
        for name in options.only or names:
            if name in USES:
                fastweight("train", train, "--out", run, *trainings["60 s"])
                speed = functools.partial(use_speed, name, run, val)
            else:
                speed = functools.partial(training_speed, train, trainings.get(name, AXIOM))
            ratios = sorted(
                speed(sys.executable) / speed(options.other) for _ in range(options.rounds)
            )
            print(name, json.dumps({"ratio": statistics.median(ratios), "all": ratios}), flush=True)


if __name__ == "__main__":
    main()
