"""Held-out loss after a given time: with default settings, and with each mixer."""

import statistics

import fastweight
from benchmarks.bench import Bench
from benchmarks.commands import python
from benchmarks.corpora import Corpus, sample_texts
from benchmarks.costs import generation_speed
from benchmarks.page import Table, rounded, spread

NO_RECALL = ("--recall", "off")
# From the README of github.com/karpathy/nanoGPT: "about 3 minutes", and its best validation loss.
NANOGPT = ["nanoGPT, one A100, as published", 1, "about 180", 1.4697]
MIXERS = ("delta", "attention", "delta,attention", "ttt-linear", "ttt-mlp")
MIXER_SECONDS = 20
LENGTHS = (5, 20, 60, 180, 600)


def time_to_a_good_model(bench: Bench) -> Table:
    """The shortest run gets 3 s more than importing torch takes."""
    table = [["Flags", "Seeds", "Seconds", "Loss"]]
    shortest = round(3 + statistics.median(_seconds_to_import_torch() for _ in range(3)), 1)
    for seconds, flags, seeds in ((shortest, (), 3), (60, (), 1), (35, NO_RECALL, 3)):
        runs = [
            bench.train(bench.plays, seconds, *flags, seed=seed)
            for seed in range(seeds)[: bench.scaled(seeds, 2)]
        ]
        losses = [fastweight.load(x.run).evaluate(bench.plays.held_out).nats_per_byte for x in runs]
        took = statistics.median(x.result["wall_seconds"] for x in runs)
        label = " ".join((f"--time {seconds}s", *flags))
        table.append([f"`{label}`", len(runs), f"{took:.1f}", spread(losses, ".3f")])
    return [*table, NANOGPT]


def _seconds_to_import_torch() -> float:
    return python("-c", "import os, torch; print('{}', flush=True); os._exit(0)")["wall_seconds"]


def lengths(bench: Bench) -> Table:
    def cell(corpus: Corpus, seconds: int) -> str:
        run, result = bench.train(corpus, seconds)
        loss = fastweight.load(run).evaluate(corpus.held_out).nats_per_byte
        is_early = result["stop_reason"] not in ("time", "stop_after")
        return f"{loss:.3f}" + f" in {result['wall_seconds']:.0f} s" * is_early

    rows = ([x.name, *(cell(x, each) for each in LENGTHS)] for x in (bench.plays, bench.library))
    return [["Loss", *(f"{seconds} s" for seconds in LENGTHS)], *rows]


def mixers(bench: Bench) -> Table:
    table = [["Mixer", "Plays", "Library", "Parameters", "Training", "Generating"]]
    size = bench.scaled(200_000, 5000)
    plays = sample_texts(bench.plays.held_out, size, longest=size)
    code = sample_texts(bench.library.held_out, size, longest=50_000)
    for mixer in MIXERS:
        on_plays, on_code = (
            bench.train(corpus, MIXER_SECONDS, "--mixer", mixer, *NO_RECALL)
            for corpus in (bench.plays, bench.library)
        )
        model = fastweight.load(on_plays.run)
        table.append(
            [
                f"`{mixer}`",
                f"{model.evaluate(text=plays).nats_per_byte:.3f}",
                f"{fastweight.load(on_code.run).evaluate(text=code).nats_per_byte:.3f}",
                rounded(on_plays.result["parameters"]),
                rounded(on_plays.result["tokens_per_second"]),
                rounded(generation_speed(model, plays[0], bench.scaled(1000, 50))),
            ]
        )
    return table
