"""Estimated against measured peak memory, memory budgets, and the cost of checkpoints."""

import json
import re
import tempfile
from pathlib import Path

from benchmarks.commands import FASTWEIGHT, fastweight, with_peak_memory
from benchmarks.quality import NO_RECALL

SIZES = ((64, 2, 16), (256, 4, 32), (384, 6, 16), (512, 8, 8))
BUDGETS_MIB = (450, 550, 700)


def peak_of(corpus: Path, *flags: object) -> dict:
    with tempfile.TemporaryDirectory() as run:
        Path(run, "val").write_text("import os\n" * 500)
        out = ("--out", Path(run, "run"), "--val", Path(run, "val"), "--max-tokens", 3_000_000)
        result = with_peak_memory(*FASTWEIGHT, "train", corpus, *out, *flags, *NO_RECALL, "--json")
    estimate = int(re.search(r"about (\d+)MiB at the peak", result["stderr"])[1])
    return {
        "flags": " ".join(map(str, flags)),
        "parameters": result["parameters"],
        "estimated_mib": estimate,
        "measured_mib": result["peak_mib"],
        "error": estimate / result["peak_mib"] - 1,
    }


def measure_memory(corpus: Path) -> dict:
    often = ("--eval-every", 3, "--checkpoint-every", 3)
    sizes = [
        peak_of(
            corpus, "--d-model", d, "--layers", layers, "--batch-size", batch, "--steps", 7, *often
        )
        for d, layers, batch in SIZES
    ]
    # A long plan asks for a larger model than any of the budgets allows.
    long_plan = ("--steps", 100_000, "--batch-size", 32, "--stop-after", 7, *often)
    budgets = {
        mib: peak_of(corpus, "--memory-budget", f"{mib}MiB", *long_plan) for mib in BUDGETS_MIB
    }
    exceeded = [mib for mib, result in budgets.items() if result["measured_mib"] > mib]
    return {"sizes": sizes, "budgets": budgets, "budgets_exceeded": exceeded}


def measure_default_run(corpus: Path, test: Path) -> dict:
    with tempfile.TemporaryDirectory() as run:
        result = fastweight("train", corpus, "--out", run, *NO_RECALL)
        events = map(json.loads, Path(run, "events.jsonl").read_text().splitlines())
        saves = [event["took"] for event in events if event["event"] == "save"]
        loss = fastweight("eval", run, test)["nats_per_byte"]
    return {
        "wall_seconds": result["wall_seconds"],
        "nats_per_byte": loss,
        "saves": len(saves),
        "share_spent_saving": sum(saves) / result["wall_seconds"],
    }
