"""What the parts share: the corpora, the trained runs and the scale."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from benchmarks.commands import command
from benchmarks.corpora import Corpus

BASE = "HuggingFaceTB/SmolLM2-135M"
QUICK_STEPS = 12


class Trained(NamedTuple):
    run: Path
    result: dict
    """What `train --json` printed, and the command's `wall_seconds`."""


@dataclasses.dataclass(frozen=True)
class Bench:
    plays: Corpus
    novel: Corpus
    library: Corpus
    cyclopts: Corpus
    more_code: list[Corpus]
    logs: Path
    bgl: Path
    gguf: Path | None
    work: Path
    is_quick: bool

    def scaled(self, full: int, quick: int) -> int:
        return quick if self.is_quick else full

    def train(self, corpus: Corpus, seconds: float = 60, *flags: object, seed: int = 0) -> Trained:
        """Parts that ask for the same run get the same one."""
        flags = ("--time", f"{seconds}s", "--seed", seed, *flags)
        run = self.work / quote(" ".join(map(str, (corpus.name, *flags))), safe=" ,")
        stored = run.with_name(f"{run.name}.json")
        if not stored.exists():
            shutil.rmtree(run, ignore_errors=True)  # An attempt that failed would be resumed.
            pause = ("--stop-after", QUICK_STEPS) if self.is_quick else ()
            result = command("train", corpus.train, "--out", run, *flags, *pause)
            stored.write_text(json.dumps(result))
        return Trained(run, json.loads(stored.read_text()))

    def train_on_base(self, base: str = BASE) -> Trained:
        return self.train(self.cyclopts, 60, "--base", base)
