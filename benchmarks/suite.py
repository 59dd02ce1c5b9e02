"""Reproduces every figure in docs/performance.md. Run it on a machine that is otherwise idle.

Each part runs in a process of its own, and is stored in OUT/results.json as soon as it is done.
"""

import argparse
import importlib
import json
import multiprocessing
import platform
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from benchmarks.commands import fastweight
from benchmarks.corpora import require_split, stdlib_split
from benchmarks.quality import plot

PLAIN_RUN = "stdlib-run-without-recall"


def hardware() -> dict:
    import torch

    from fastweight._ops.kernels import supported_instruction_sets
    from fastweight.optim import choose_precision

    return {
        "processor": torch.cpu.get_capabilities().get("cpu_name", platform.processor()),
        "threads": torch.get_num_threads(),
        "kernels": supported_instruction_sets()[-1],
        "precision": str(choose_precision("auto", "cpu")),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def list_parts(runs: dict[str, tuple[Path, Path, Path]], out: Path, seeds: int) -> dict[str, tuple]:
    """Each part's function, as `module.name`, and its arguments."""
    (_, train, val), (_, code, unseen_code) = runs["plays"], runs["stdlib"]
    axiom = (train, val, 130, "--arch", "axiom")
    return {
        "recall_modes": ("quality.measure_recall_modes", train, val, seeds),
        "a100_loss": ("quality.measure_a100_loss", train, val, seeds),
        "compressors": ("compressors.measure", runs),
        "completion": ("completion.measure", runs),
        "recall_speed": ("recall_costs.measure_speed", {x: runs[x] for x in ("plays", "stdlib")}),
        "gigabyte": ("recall_costs.measure_gigabyte",),
        "race": ("quality.measure_race", train, val, seeds),
        "shakespeare": ("quality.measure_against_attention", train, val, 20, seeds),
        "stdlib": ("quality.measure_against_attention", code, unseen_code, 20, seeds),
        "long": ("quality.measure_against_attention", train, val, 180, seeds, "--val", val),
        "associative_recall": ("associative_recall.measure", seeds),
        "rule": ("rule.measure",),
        "ttt_rule": ("ttt_rule.measure",),
        "peak": ("speed.measure_shares", code),
        "sharing": ("speed.measure_sharing", train),
        "windows": ("throughput.measure_windows", code),
        "processes": ("throughput.measure_processes", train),
        "memory": ("footprint.measure_memory", code),
        "sharding": ("sharding.measure_memory", train),
        "muon_shares": ("sharding.measure_muon",),
        "default_run": ("footprint.measure_default_run", train, val),
        "soak": ("soak.measure",),
        "rank_soak": ("rank_soak.measure",),
        "limits": ("limits.measure", train, code),
        "sampler": ("sampler.measure",),
        "prepare": ("prepare.measure",),
        "blanking": ("blanking.measure",),
        "reading": ("reading.measure",),
        "axiom": ("axiom.measure",),
        "axiom_loss": ("quality.over_seeds", 1, *axiom),
        "axiom_gradients": ("quality.measure_axiom_gradients", train, val),
        **{
            name: (f"{name}.measure", out / PLAIN_RUN)
            for name in ("adapt", "anomalies", "long_context", "generation")
        },
    }


def list_runs(
    shakespeare: Path, novel: Path | None, out: Path
) -> dict[str, tuple[Path, Path, Path]]:
    """For each corpus: a run that the parts share, its training text, and its held-out text."""
    folders = {"plays": shakespeare} | ({"novel": novel} if novel else {})
    texts = {name: (each / "train.txt", each / "val.txt") for name, each in folders.items()}
    texts["stdlib"] = stdlib_split(out / "stdlib")
    return {name: (out / f"{name}-run", *paths) for name, paths in texts.items()}


def uses(part: tuple, run: Path) -> bool:
    tables = [each for each in part if isinstance(each, dict)]
    return run in part or any(run in paths for table in tables for paths in table.values())


def call(name: str, *arguments: object) -> dict:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


def in_new_process(function: Callable[..., dict], *arguments: object) -> dict:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("shakespeare", type=Path, help="a folder with train.txt and val.txt")
    parser.add_argument("--novel", type=Path, help="another such folder, for War and Peace")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run just these parts")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    for folder in filter(None, (options.shakespeare, options.novel)):
        require_split(parser, folder)
    runs = list_runs(options.shakespeare, options.novel, options.out)
    parts = list_parts(runs, options.out, options.seeds)
    if unknown := set(options.only or ()) - parts.keys():
        parser.error(f"no part {', '.join(unknown)}; there are {', '.join(parts)}")

    if "compressors" in (options.only or parts) and not (
        shutil.which("zpaq") and find_spec("pyppmd")
    ):
        parser.error("the part compressors needs the program zpaq and the Python package pyppmd")

    stored = options.out / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    results["hardware"] = in_new_process(hardware)
    shared = {run: (train, "--time", "90s") for run, train, _ in runs.values()}
    shared[options.out / PLAIN_RUN] = (runs["stdlib"][1], "--time", "60s", "--recall", "off")
    for run in shared:
        shutil.rmtree(run, ignore_errors=True)
    for name in options.only or parts:
        for run, arguments in shared.items():
            if uses(parts[name], run) and not run.exists():
                fastweight("train", *arguments, "--out", run)
        results[name] = in_new_process(call, *parts[name])
        print(name, json.dumps(results[name]), flush=True)
        stored.write_text(json.dumps(results, indent=2))
    if "recall_modes" in results:
        plot(results, options.out / "loss.png")
