"""Scoring and training speed against the real Axiom engine (Linux x86-64), both in float32.

The engine's start-up is left out of its figures: each is the difference between two runs.
"""

import statistics

import fastweight
from benchmarks.bench import Bench
from benchmarks.commands import command, seconds_of
from benchmarks.corpora import sample_texts
from benchmarks.page import Table, rounded
from tests.support.axiom_engine import engine_scores, run_engine

AXIOM = {"arch": "axiom", "precision": "fp32", "max_tokens": 200_000}
SCORED = {"d_model": 256, "layers": 4, "vocab_size": 8000}
CHARACTERS = 1000
"""Of each text, so that it stays within the 512 tokens that the engine reads."""
BATCH, WINDOW = 8, 32
# The engine's `--mode train`. Its vocabulary is 256, and ours has room for the special tokens too.
TRAINED = {"d_model": 64, "layers": 2, "vocab_size": 260, "batch_size": BATCH, "window": WINDOW}
TRAINED |= {"gradient": "token", "optimizer": "adamw"}


def scoring_speeds(bench: Bench) -> tuple[float, float]:
    """Both score the same files with the same model, one text at a time."""
    run, exported = bench.work / "axiom-scored", bench.work / "axiom-exported"
    fastweight.train(bench.cyclopts.train, run, steps=20, batch_size=1, **AXIOM, **SCORED)
    command("export", run, "--format", "axiom", "--out", exported)
    files = exported / "model.bin", exported / "tokenizer.json"
    texts = sample_texts(bench.library.held_out, CHARACTERS * bench.scaled(4, 1), CHARACTERS)

    start_up = min(seconds_of(lambda: engine_scores(*files, ["a b"])) for _ in range(2))
    theirs = []
    engine = seconds_of(lambda: theirs.extend(engine_scores(*files, texts))) - start_up
    model = fastweight.load(files[0])

    def score() -> list[float]:
        return [model.evaluate(text=text).loss for text in texts]

    for loss, (expected, _) in zip(score(), theirs, strict=True):
        if abs(loss - expected) > 1e-2:
            raise RuntimeError(f"The engine's loss is {expected}, and ours is {loss}.")
    tokens = sum(count for _, count in theirs)
    return tokens / engine, tokens / statistics.median(seconds_of(score) for _ in range(3))


def training_speeds(bench: Bench) -> tuple[float, float]:
    def engine_seconds(steps: int) -> float:
        arguments = f"--mode train --epochs 1 --steps-per-epoch {steps} --batch-size {BATCH} "
        arguments += f"--seq-len {WINDOW} --checkpoint model.bin --device cpu"
        return seconds_of(lambda: run_engine(arguments.split()))

    steps, run = bench.scaled(20, 5), bench.work / "axiom-trained"
    engine = steps * BATCH * WINDOW / (engine_seconds(steps + 1) - engine_seconds(1))
    ours = fastweight.train(bench.cyclopts.train, run, steps=10 * steps, **AXIOM, **TRAINED)
    return engine, ours.tokens_per_second


def measure(bench: Bench) -> Table:
    table = [["Tokens/s", "Engine", "fastweight", "Ratio"]]
    for name, shape, (engine, ours) in (
        ("Scoring", SCORED, scoring_speeds(bench)),
        ("Training", TRAINED, training_speeds(bench)),
    ):
        label = f"{name}, {shape['d_model']}×{shape['layers']}"
        table.append([label, *map(rounded, (engine, ours, ours / engine))])
    return table
