"""Kills a training command at random moments, and compares where it ends with an unbroken run."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.commands import FASTWEIGHT, fastweight

SETTINGS = (
    *("--d-model", 64, "--layers", 2, "--window", 32, "--batch-size", 8, "--dropout", 0.1),
    *("--vocab-size", 512, "--eval-every", 7, "--checkpoint-every", 3),
)


def outcome(run: Path) -> dict[str, bytes]:
    newest = max((run / "checkpoints").glob("step-????????"))
    files = [run / "metrics.jsonl", *(run / "best").iterdir(), *newest.glob("*.safetensors")]
    kept = (file for file in files if not file.name.startswith("."))
    return {str(file.relative_to(run)): file.read_bytes() for file in kept}


def kill_once(command: list[str], run: Path, delay: float) -> bool:
    """Whether it struck during a save. The delay counts from the command's first notice."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        time.sleep(delay)
        process.kill()
    if process.returncode != -signal.SIGKILL:
        raise RuntimeError("The run ended before all the kills were dealt. Give it more steps.")
    return any(run.glob("checkpoints/.step-*")) or any(run.glob("best/.*"))


def measure(kills: int = 100, seed: int = 0) -> dict:
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        straight, broken = Path(folder, "straight"), Path(folder, "broken")
        # The text is small, so that the run crosses many epochs.
        command = (
            "train",
            os.__file__,
            *SETTINGS,
            "--recall",
            "off",
            "--steps",
            30 * kills,
            "--out",
        )
        reference = fastweight(*command, straight)
        arguments = [sys.executable, *FASTWEIGHT, *map(str, command), broken]
        longest = reference["wall_seconds"] / kills
        in_saves = sum(kill_once(arguments, broken, rng.uniform(0, longest)) for _ in range(kills))
        reached = fastweight("info", broken)["step"]
        fastweight(*command, broken)
        expected, found = outcome(straight), outcome(broken)
    return {
        "kills": kills,
        "kills_during_a_save": in_saves,
        "step_at_last_kill": reached,
        "steps": reference["step"],
        "files_compared": len(expected),
        "differences": sorted(
            name for name in expected | found if expected.get(name) != found.get(name)
        ),
    }


if __name__ == "__main__":
    result = measure()
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["differences"]))
