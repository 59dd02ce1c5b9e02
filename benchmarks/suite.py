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
from pathlib import Path

from benchmarks.commands import fastweight
from benchmarks.corpora import stdlib_split
from benchmarks.quality import plot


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


def list_parts(shakespeare: Path, out: Path, seeds: int) -> dict[str, tuple]:
    """Each part's function, as `module.name`, and its arguments."""
    train, val = shakespeare / "train.txt", shakespeare / "val.txt"
    code, unseen_code = stdlib_split(out / "stdlib")
    axiom = (train, val, 130, "--arch", "axiom")
    return {
        "race": ("quality.measure_race", train, val, seeds),
        "shakespeare": ("quality.measure_against_attention", train, val, 20, seeds),
        "stdlib": ("quality.measure_against_attention", code, unseen_code, 20, seeds),
        "long": ("quality.measure_against_attention", train, val, 180, seeds, "--val", val),
        "recall": ("recall.measure", seeds),
        "rule": ("rule.measure",),
        "efficiency": ("throughput.measure_efficiency", code),
        "interleaved": ("interleaved.measure", code),
        "windows": ("throughput.measure_windows", code),
        "processes": ("throughput.measure_processes", code),
        "memory": ("footprint.measure_memory", code),
        "default_run": ("footprint.measure_default_run", train, val),
        "soak": ("soak.measure",),
        "sampler": ("sampler.measure",),
        "prepare": ("prepare.measure",),
        "axiom": ("axiom.measure",),
        "axiom_loss": ("quality.over_seeds", 1, *axiom),
        "axiom_gradients": ("quality.measure_axiom_gradients", train, val),
        **{
            name: (f"{name}.measure", out / "stdlib-run")
            for name in ("adapt", "anomalies", "long_context", "generation")
        },
    }


def call(name: str, *arguments: object) -> dict:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


def in_new_process(function: Callable[..., dict], *arguments: object) -> dict:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("shakespeare", type=Path, help="a folder with train.txt and val.txt")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run just these parts")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if not all((options.shakespeare / name).is_file() for name in ("train.txt", "val.txt")):
        parser.error(f"{options.shakespeare} lacks train.txt or val.txt; see docs/performance.md")
    parts = list_parts(options.shakespeare, options.out, options.seeds)
    if unknown := set(options.only or ()) - parts.keys():
        parser.error(f"no part {', '.join(unknown)}; there are {', '.join(parts)}")

    stored, run = options.out / "results.json", options.out / "stdlib-run"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    results["hardware"] = in_new_process(hardware)
    shutil.rmtree(run, ignore_errors=True)
    for name in options.only or parts:
        if run in parts[name] and not run.exists():
            fastweight("train", options.out / "stdlib" / "train", "--out", run, "--time", "60s")
        results[name] = in_new_process(call, *parts[name])
        print(name, json.dumps(results[name]), flush=True)
        stored.write_text(json.dumps(results, indent=2))
    if {"race", "shakespeare", "long"} <= results.keys():
        plot(results, options.out / "loss.png")
