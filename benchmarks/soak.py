"""Kills training at random moments, and compares where it ends with an unbroken run.

python -m benchmarks.soak [KILLS]
"""

import collections
import json
import multiprocessing
import os
import random
import shutil
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

SHAPE = ("--d-model", 32, "--layers", 1, "--window", 32, "--batch-size", 8, "--vocab-size", 512)
# One saves by steps. The other saves by the clock, which is sped up, and so also in the middle of
# a shard and of an evaluation.
RECIPES = (
    (*SHAPE, "--dropout", 0.1, "--steps", 150, "--eval-every", 14, "--checkpoint-every", 3),
    (*SHAPE, "--dropout", 0.1, "--steps", 90, "--eval-every", 45, "--val", "val"),
)


def outcome(run: Path) -> dict[str, bytes]:
    newest = max((run / "checkpoints").glob("step-????????"))
    files = [run / "metrics.jsonl", *(run / "best").iterdir(), *newest.glob("*.safetensors")]
    files += [*run.glob("data/*/*.bin"), *run.glob("data/*/recall/*")]
    kept = (file for file in files if not file.name.startswith("."))
    return {str(file.relative_to(run)): file.read_bytes() for file in kept}


def differences(expected: dict[str, bytes], found: dict[str, bytes]) -> list[str]:
    return sorted(name for name in expected | found if expected.get(name) != found.get(name))


def copy_library(folder: Path, pattern: str) -> Path:
    folder.mkdir(exist_ok=True)
    for path in Path(sysconfig.get_path("stdlib")).glob(pattern):
        shutil.copy(path, folder)
    return folder


def train(folder: Path, arguments: tuple) -> None:
    from fastweight import _save_schedule
    from fastweight._cli.app import run

    _save_schedule.FIRST_SECONDS = _save_schedule.USUAL_SECONDS = 0.05
    os.chdir(folder)
    with open("log", "w") as log:
        sys.stderr = log
        sys.exit(run(["train", "text", *map(str, arguments)]))


def attempt(folder: Path, arguments: tuple, delay: float | None = None) -> bool:
    """Whether it was killed. Each is a fork, so that no kill is wasted on importing torch."""
    process = multiprocessing.get_context("forkserver").Process(
        target=train, args=(folder, arguments)
    )
    process.start()
    process.join(delay)
    process.kill()
    process.join()
    told = (folder / "log").read_text() if (folder / "log").exists() else ""
    if process.exitcode > 0 or "damaged" in told:
        raise RuntimeError(told)
    return process.exitcode < 0


def phase_of(run: Path) -> str:
    if any(run.glob("checkpoints/.step-*")) or any(run.glob("best/.*")):
        return "saving"
    states = sorted(run.glob("checkpoints/step-*/state.json"))
    if not states:
        return "preparing"
    is_evaluating = json.loads(states[-1].read_text())["state"]["tally"]["evaluation"]
    return "evaluating" if is_evaluating else "training"


def measure(kills: int = 1000, seed: int = 0) -> dict:
    multiprocessing.set_forkserver_preload(["fastweight._api.training", "fastweight._cli.app"])
    rng, phases, runs, different = random.Random(seed), collections.Counter(), 0, []
    with tempfile.TemporaryDirectory() as name:
        folder, broken, references = Path(name), Path(name, "broken"), []
        copy_library(folder / "text", "[a-c]*.py")
        copy_library(folder / "val", "[f-g]*.py")
        attempt(folder, ("--steps", 1, "--out", "warm-up"))
        for number, recipe in enumerate(RECIPES):
            started = time.monotonic()
            attempt(folder, (*recipe, "--out", number))
            references.append((outcome(folder / str(number)), time.monotonic() - started))
        while phases.total() < kills:
            recipe, (expected, seconds) = RECIPES[runs % 2], references[runs % 2]
            # Mostly short lives, and now and then one long enough for any single task.
            # They are shorter still in the preparation, which is brief and would get few kills.
            rate = 32 / seconds
            while attempt(folder, (*recipe, "--out", broken), rng.expovariate(rate)):
                phases[phase := phase_of(broken)] += 1
                rate = (32 if phase == "preparing" else 12) / seconds
            different += differences(expected, outcome(broken))
            runs += 1
            shutil.rmtree(broken)
    return {"kills": phases.total(), **phases, "runs": runs, "differences": different}


if __name__ == "__main__":
    result = measure(*map(int, sys.argv[1:]))
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["differences"]))
