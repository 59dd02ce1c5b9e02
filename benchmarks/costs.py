"""What it costs to prepare text and to use a model, with recall, without it, and adapting."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import fastweight
from benchmarks.bench import Bench
from benchmarks.commands import FASTWEIGHT, with_peak_memory
from benchmarks.corpora import files_in, sample_texts
from benchmarks.page import Table, rounded

PROMPT = 3000


def bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


def generation_speed(model: fastweight.Model, text: str, tokens: int) -> float:
    """Reading the prompt is left out. A piece is at least one token, and nearly always one."""
    gaps = []
    for seed in range(100):  # The model may end its document early.
        pieces = model.stream(text[:PROMPT], max_tokens=tokens, temperature=1.0, seed=seed)
        gaps += [b - a for a, b in itertools.pairwise(time.perf_counter() for _ in pieces)]
        if len(gaps) >= tokens // 2:
            break
    return len(gaps) / sum(gaps)


def scoring_speed(model: fastweight.Model, texts: list[str]) -> float:
    start = time.perf_counter()
    return model.evaluate(text=texts).tokens / (time.perf_counter() - start)


def of_preparing(corpus: Path) -> Table:
    with tempfile.TemporaryDirectory() as run:
        result = with_peak_memory(*FASTWEIGHT, "prepare", corpus, "--out", run, "--json")
        stored = bytes_in(Path(run))
    return [
        [f"`prepare` on {bytes_in(corpus) / 1e6:.0f} MB", f"{result['wall_seconds']:.1f} s"],
        ["Its peak memory", f"{rounded(result['peak_mib'])} MiB"],
        ["Its tokens and index", f"{stored / 1e6:.0f} MB"],
    ]


def of_recall(bench: Bench, run: Path, texts: list[str]) -> Table:
    """Beside the same network with its recall taken out."""
    plain = bench.work / "without-recall"
    fastweight.train(bench.cyclopts.train, plain, init_from=run, recall="off", steps=1)
    models, rounds = (fastweight.load(run), fastweight.load(plain)), bench.scaled(7, 1)

    def in_turn(task: str, speed: Callable[[fastweight.Model], float]) -> Table:
        pairs = [[speed(model) for model in models] for _ in range(rounds)]
        on, off = (rounded(statistics.median(each)) for each in zip(*pairs, strict=True))
        return [[task, f"{on} tokens/s"], [f"{task} without recall", f"{off} tokens/s"]]

    return [
        *in_turn("`eval`", lambda model: scoring_speed(model, texts)),
        *in_turn("`generate`", lambda model: generation_speed(model, texts[0], 1000)),
    ]


def of_adapting(run: Path, texts: list[str]) -> Table:
    model = fastweight.load(run)
    frozen = model.evaluate(text=texts)
    model.evaluate(text="import os\n", adapt=True)  # The first call also chooses the rate.
    start = time.perf_counter()
    adapted = model.evaluate(text=texts, adapt=True)
    return [
        ["`eval --adapt`", f"{rounded(adapted.tokens / (time.perf_counter() - start))} tokens/s"],
        ["Its change in loss", f"{adapted.nats / frozen.nats - 1:+.1%}"],
    ]


def measure(bench: Bench) -> Table:
    run = bench.train(bench.library).run
    texts = sample_texts(bench.library.held_out, bench.scaled(100_000, 3000), longest=50_000)
    return [
        ["Measure", "Result"],
        *of_preparing(bench.library.train),
        *of_recall(bench, run, texts),
        *of_adapting(run, texts),
    ]
