"""Whether the samples of a model stutter or loop, after default training on little text."""

import re

import fastweight
from benchmarks.bench import Bench
from benchmarks.completion import loops
from benchmarks.corpora import Corpus, read_texts
from benchmarks.page import Table

SIZES = {"8 kB": 8000, "20 kB": 20_000, "100 kB": 100_000, "1 MB": 1_000_000}
PROMPT = 200
# Rules of dashes and indentation repeat with good reason, so the piece must have a letter.
STUTTER = re.compile(r"(\W?[^\W\d_]{1,12}?)\1{5}")


def faulty_samples(bench: Bench, corpus: Corpus, size: int, samples: int) -> int:
    """Every other sample has a held-out prompt, and the rest have none."""
    folder, left = bench.work / f"{corpus.name} {size}", size
    folder.mkdir()
    for number, text in enumerate(read_texts(corpus.train)):
        if left > 0:
            (folder / f"{number}.txt").write_text(text[:left], encoding="utf-8")
            left -= len(text)
    length = {"steps": 12} if bench.is_quick else {}
    model = fastweight.load(fastweight.train(folder, f"{folder} run", **length).run)
    held_out, faulty = "".join(read_texts(corpus.held_out)), 0
    for seed in range(samples):
        prompt = held_out[seed * len(held_out) // samples :][: PROMPT * (seed % 2)]
        pieces = list(model.stream(prompt, seed=seed))
        faulty += loops(pieces) or bool(STUTTER.search("".join(pieces)))
    return faulty


def measure(bench: Bench) -> Table:
    samples = bench.scaled(100, 2)
    table = [[f"Of {samples} samples", *SIZES]]
    for corpus in (bench.novel, bench.library):
        table.append(
            [corpus.name, *(faulty_samples(bench, corpus, x, samples) for x in SIZES.values())]
        )
    return table
