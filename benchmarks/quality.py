"""Loss against wall clock: default settings, the attention baseline and nanoGPT's CPU recipe."""

import math
import statistics
import tempfile
from pathlib import Path

from benchmarks.commands import FASTWEIGHT, python

NO_RECALL = ("--recall", "off")


def train_and_score(train: Path, test: Path, seconds: float, seed: int, *flags: object) -> dict:
    with tempfile.TemporaryDirectory() as run:
        length = ("--time", f"{seconds:.1f}s", "--seed", seed)
        trained = python(*FASTWEIGHT, "train", train, "--out", run, *length, *flags, "--json")
        scored = python(*FASTWEIGHT, "eval", run, test, "--json")
    kept = ("wall_seconds", "step", "parameters", "tokens_per_second")
    return {"nats_per_byte": scored["nats_per_byte"], **{key: trained[key] for key in kept}}


def summarise(runs: list[dict]) -> dict:
    losses = [run["nats_per_byte"] for run in runs]
    return {
        "nats_per_byte": statistics.median(losses),
        "lowest": min(losses),
        "highest": max(losses),
        "wall_seconds": statistics.median(run["wall_seconds"] for run in runs),
        "runs": runs,
    }


def over_seeds(seeds: int, train: Path, test: Path, seconds: float, *flags: object) -> dict:
    return summarise([train_and_score(train, test, seconds, seed, *flags) for seed in range(seeds)])


def measure_race(train: Path, val: Path, seeds: int) -> dict:
    """The short run gets a little under a tenth of the time that the baseline has just taken."""
    baseline = summarise([python("-m", "benchmarks.gpt2", train, val, n) for n in range(seeds)])
    for run in baseline["runs"]:
        del run["stderr"]
    seconds = math.floor(0.9 * baseline["wall_seconds"]) / 10
    short = over_seeds(seeds, train, val, seconds, *NO_RECALL)
    ratio = short["wall_seconds"] / baseline["wall_seconds"]
    return {"gpt2": baseline, "fastweight": short, "share_of_time": ratio}


def measure_against_attention(
    train: Path, test: Path, seconds: float, seeds: int, *flags: object
) -> dict:
    runs = {"fastweight": [], "attention": []}
    for seed in range(seeds):
        for name, mixer in (("fastweight", "delta"), ("attention", "attention")):
            runs[name].append(
                train_and_score(train, test, seconds, seed, "--mixer", mixer, *NO_RECALL, *flags)
            )
    return {name: summarise(each) for name, each in runs.items()}


def measure_recall_modes(train: Path, test: Path, seeds: int) -> dict:
    return {
        f"{seconds} s, {mode}": over_seeds(seeds, train, test, seconds, "--recall", mode)
        for seconds in (10, 60, 180)
        for mode in ("corpus", "document", "off")
    }


def measure_a100_loss(train: Path, test: Path, seeds: int) -> dict:
    """The times within which we aim to reach nanoGPT's published 1.4697."""
    return {
        "6 s": over_seeds(seeds, train, test, 6),
        "40 s, no recall": over_seeds(seeds, train, test, 40, *NO_RECALL),
    }


def measure_axiom_gradients(train: Path, test: Path, seconds: float = 15) -> dict:
    modes = {"plain": (), "gated": ("--stabilize", "--learned-gate", "--inner-lr", 0.1)}
    return {
        f"{mode}, {gradient}": train_and_score(
            train, test, seconds, 0, "--arch", "axiom", "--gradient", gradient, *flags
        )["nats_per_byte"]
        for mode, flags in modes.items()
        for gradient in ("window", "token")
    }


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    modes = results["recall_modes"]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    series = {
        f"fastweight --recall {mode}": [each for name, each in modes.items() if name.endswith(mode)]
        for mode in ("corpus", "document", "off")
    }
    for label, points in series.items():
        seconds, losses = (
            [each[key] for each in points] for key in ("wall_seconds", "nats_per_byte")
        )
        spread = [
            [abs(p[end] - p["nats_per_byte"]) for p in points] for end in ("lowest", "highest")
        ]
        axes.errorbar(seconds, losses, spread, marker="o", markersize=4, capsize=3, label=label)
    axes.axhline(
        1.4697, color="black", linestyle=":", label="nanoGPT on an A100, which has no recall"
    )
    axes.set(xscale="log", xlabel="seconds", ylabel="nats per byte", title="Tiny Shakespeare")
    axes.set_xticks([10, 20, 50, 100, 200], ["10", "20", "50", "100", "200"])
    axes.legend(frameon=False, loc="upper right", fontsize="small")
    figure.savefig(path, dpi=110)
