"""Whether a vendored, slightly edited copy of every file harms the model of a code base."""

import argparse
import random
import shutil
import statistics
import tempfile
from pathlib import Path

import cyclopts

import fastweight
from benchmarks.commands import command
from benchmarks.corpora import code_base, files_in, read_texts

EDITED_ONE_IN, TARGET = 30, 1.02


def edited(text: str, rng: random.Random) -> str:
    """A comment on top, and one line in thirty dropped or given a remark."""
    lines = ["# Vendored. Change it upstream."]
    for line in text.split("\n"):
        lines += (
            [line] if rng.randrange(EDITED_ONE_IN) else rng.choice([[], [f"{line}  # patched"]])
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", default="60s")
    parser.add_argument("--seeds", type=int, default=3)
    options, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        corpus = code_base(Path(cyclopts.__file__).parent, [".py"], work)
        doubled = shutil.copytree(corpus.train, work / "doubled")
        for file in files_in(shutil.copytree(corpus.train, doubled / "copy")):
            file.write_text(edited(file.read_text(encoding="utf-8"), rng), encoding="utf-8")
        near_copies, means = [edited(text, rng) for text in read_texts(corpus.train)[::8]], []
        for train in (corpus.train, doubled):
            losses = []
            for seed in range(options.seeds):
                run = work / f"{train.name}-{seed}"
                command("train", train, "--out", run, "--time", options.time, "--seed", seed)
                model = fastweight.load(run)
                losses.append(model.evaluate(corpus.held_out).nats_per_byte)
                copied = model.evaluate(text=near_copies).nats_per_byte
                print(
                    f"{run.name}: {losses[-1]:.4f} unseen, {copied:.4f} on near copies", flush=True
                )
            means.append(statistics.mean(losses))
    print(f"With twins the loss is {means[1] / means[0]:.3f} times as high. Target: {TARGET}.")


if __name__ == "__main__":
    main()
