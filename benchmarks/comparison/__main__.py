"""Makes docs/comparison.md again, in OUT. Run it on a machine that is otherwise idle.

Each result is stored in OUT/results.json at once, so the same command goes on after a stop.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.comparison import page, trials
from benchmarks.comparison.trials import Corpus, Tuning, best
from benchmarks.corpora import require_split, sample_texts, stdlib_split
from benchmarks.suite import hardware
from fastweight._files import write_atomic

MIXERS = ("delta", "attention", "ttt-linear", "ttt-mlp")
HYBRIDS = ("delta,attention", "ttt-linear,attention", "delta,ttt-linear")
WINDOWS, RATES, RECALL_RATES = (64, 256, 512), (0.025, 0.0125, 0.05), (0.01, 0.03)
TUNING_SEED = 100
SECONDS, TUNING_STEPS, STEPS, SPEED_STEPS = 30, 400, 800, 100
HELD_OUT_CODE_BYTES = 400_000

Job = tuple
"""A pattern of mixers, and then the other arguments of a measurement."""


class Results:
    def __init__(self, path: Path) -> None:
        self._path, self.hardware = path, hardware()
        self._known = json.loads(path.read_text()) if path.exists() else {"hardware": self.hardware}
        if (earlier := self._known["hardware"]) != self.hardware:
            raise SystemExit(f"{path} was measured on {earlier}. Choose another --out.")

    def measure(self, trial: Callable, jobs: list[Job], is_timed: bool = False) -> dict:
        """Timed jobs take turns with all the cores. The others run side by side, with one each."""
        keys = {job: json.dumps([trial.__name__, *job], default=os.path.abspath) for job in jobs}
        missing = [job for job, key in keys.items() if key not in self._known]
        workers, start = (1, None) if is_timed else (torch.get_num_threads(), trials.use_one_thread)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start) as pool:
            for job, result in zip(
                missing, pool.map(trial, *zip(*missing, strict=True)), strict=True
            ):
                print(keys[job], json.dumps(result), flush=True)
                self._known[keys[job]] = result
                write_atomic(self._path, json.dumps(self._known, indent=1).encode())
        return {job: self._known[key] for job, key in keys.items()}


def tune(results: Results, corpora: dict[str, Corpus]) -> dict[str, dict[Tuning, float]]:
    """The windows at the first rate, then the other rates at each pattern's best window."""
    scores = {pattern: {} for pattern in (*MIXERS, *HYBRIDS)}

    def score(candidates: list[tuple[str, Tuning]]) -> None:
        jobs = {
            (pattern, tuning): [
                (pattern, x, tuning, TUNING_STEPS, TUNING_SEED) for x in corpora.values()
            ]
            for pattern, tuning in candidates
        }
        losses = results.measure(trials.validation_loss, [j for own in jobs.values() for j in own])
        for (pattern, tuning), own in jobs.items():
            scores[pattern][tuning] = statistics.geometric_mean(losses[job] for job in own)

    score([(pattern, Tuning(window, RATES[0])) for pattern in scores for window in WINDOWS])
    score([(p, best(own)._replace(lr=lr)) for p, own in scores.items() for lr in RATES[1:]])
    return scores


def associative_recall(results: Results, patterns: list[str], seeds: range) -> dict:
    jobs = [(pattern, lr, TUNING_SEED) for pattern in patterns for lr in RECALL_RATES]
    tried = results.measure(trials.recall_accuracy, jobs)
    rates = {p: max(RECALL_RATES, key=lambda lr: tried[p, lr, TUNING_SEED]) for p in patterns}
    jobs = [(pattern, rates[pattern], seed) for pattern in patterns for seed in seeds]
    found = results.measure(trials.recall_accuracy, jobs)
    return {p: [found[p, rates[p], n] for n in seeds] for p in patterns}


def compare(results: Results, corpora: dict[str, Corpus], seeds: range) -> dict:
    scores = tune(results, corpora)
    patterns = [*MIXERS, min(HYBRIDS, key=lambda pattern: min(scores[pattern].values()))]

    def each_pattern(trial: Callable, corpus: Corpus, length: int, is_timed: bool) -> dict:
        jobs = [(p, corpus, best(scores[p]), length, seed) for seed in seeds for p in patterns]
        found = results.measure(trial, jobs, is_timed)
        return {p: [found[job] for job in jobs if job[0] == p] for p in patterns}

    def each_corpus(trial: Callable, length: int, is_timed: bool) -> dict:
        return {name: each_pattern(trial, x, length, is_timed) for name, x in corpora.items()}

    return {
        "tuning": scores,
        "tokens": each_corpus(trials.at_equal_tokens, STEPS, is_timed=False),
        "recall": associative_recall(results, patterns, seeds),
        "time": each_corpus(trials.at_equal_time, SECONDS, is_timed=True),
        "speed": each_pattern(trials.speed_and_state, corpora["prose"], SPEED_STEPS, is_timed=True),
    }


def code_corpus(folder: Path) -> Corpus:
    train, held_out = stdlib_split(folder)
    sample = folder / "held-out-sample"
    shutil.rmtree(sample, ignore_errors=True)
    sample.mkdir()
    for number, text in enumerate(sample_texts(held_out, HELD_OUT_CODE_BYTES)):
        (sample / f"{number:03}.py").write_text(text, encoding="utf-8")
    return Corpus(train, sample)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    parser.add_argument("shakespeare", type=Path, help="a folder with train.txt and val.txt")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/comparison"))
    options = parser.parse_args()
    require_split(parser, options.shakespeare)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    prose = Corpus(options.shakespeare / "train.txt", options.shakespeare / "val.txt")
    corpora = {"prose": prose, "code": code_corpus(options.out / "stdlib")}
    results = Results(options.out / "results.json")
    figures = compare(results, corpora, range(options.seeds))
    page.write(figures, results.hardware, options.out)
    print(f"Wrote {options.out / page.PAGE.name} and its plot.")


if __name__ == "__main__":
    main()
