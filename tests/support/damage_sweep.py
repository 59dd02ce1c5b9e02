"""Damages each stored file in turn, runs commands on it, and follows the advice that they give.

The tests run a seeded part. For all of it: PYTHONPATH=tests python -m support.damage_sweep
"""

import collections
import itertools
import json
import random
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from support.commands import fastweight, fastweight_json
from support.runs import TINY, tensors, write_corpus

RECIPE = ("--steps", 12, "--eval-every", 4, "--checkpoint-every", 4, "--dropout", 0.1)
SAMPLING = ("--prompt", "the cat", "--max-tokens", 8, "--seed", 0)
RUN_COMMANDS = ("resume", "same command", "eval", "adapt", "export", "info", "report")
COMMANDS = {
    "paused": RUN_COMMANDS,
    "finished": ("resume", "same command"),
    "fine-tuned": ("resume", "same command"),
    "model": ("eval", "generate"),
    "hf": ("eval",),
    "memory": ("remember",),
}


class Case(NamedTuple):
    subject: str
    file: str
    damage: str
    command: str


def damage(path, how):
    data = bytearray(path.read_bytes())
    if how == "delete":
        return path.unlink()
    if how == "truncate":
        return path.write_bytes(data[: len(data) // 2])
    rng = random.Random(f"{path.name} {how}")
    if how == "flip version":
        digit = re.search(rb'version\\?": (\d)', data)
        place, bit = digit.start(1) if digit else 0, 0
    else:  # Every other flip is in the first kilobyte, where a header would be.
        reach = len(data) if int(how.split()[1]) % 2 else min(len(data), 1000)
        place, bit = rng.randrange(reach), rng.randrange(8)
    data[place] ^= 1 << bit
    return path.write_bytes(data)


class Sweep:
    def __init__(self, folder):
        self.whole, self.work = folder / "whole", folder / "work"
        self.corpus, self.text = write_corpus(folder / "corpus", 120), folder / "text.txt"
        self.text.write_text("my aunt paints naïve art.\na dog likes the cat.\n" * 9, "utf-8")
        other, origin = write_corpus(folder / "other", 20, seed=1), folder / "origin"
        (other / "more.txt").write_text("Quite different words, again and again. " * 50)
        fastweight_json("train", other, "--out", origin, *TINY, "--steps", 2)
        self.flags = dict.fromkeys(("paused", "finished"), (*TINY, *RECIPE))
        self.flags["fine-tuned"] = ("--init-from", origin, "--batch-size", 6, *RECIPE)
        for name, flags in self.flags.items():
            pause = () if name == "finished" else ("--stop-after", 6)
            fastweight_json("train", self.corpus, "--out", self.whole / name, *flags, *pause)
        for name in ("model", "hf", "memory"):
            self.make(name, self.whole / name)
        self._expected = {}

    def make(self, subject, folder):
        run = self.whole / "finished"
        if subject == "memory":
            folder.mkdir(exist_ok=True)
            reading = ("--context", self.text, "--adapt-rate", 0.01)
            fastweight_json("generate", run, *reading, "--save-memory", folder / "m", *SAMPLING)
        else:
            format = "hf" if subject == "hf" else "fastweight"
            fastweight_json("export", run, "--format", format, "--with-corpus", "--out", folder)

    def cases(self, flips):
        damages = ["delete", "truncate", "flip version", *(f"flip {n}" for n in range(flips))]
        for subject, commands in COMMANDS.items():
            top = self.whole / subject
            files = (path for path in sorted(top.rglob("*")) if path.is_file())
            names = [str(path.relative_to(top)) for path in files if path.stat().st_size]
            yield from itertools.starmap(
                Case, itertools.product([subject], names, damages, commands)
            )

    def judge(self, case):
        """ "same", "warned" or "advice worked". Anything else is an AssertionError."""
        if (key := (case.subject, case.command)) not in self._expected:
            self._restore(case.subject)
            self._expected[key] = self._run(case)[1]
            assert self._expected[key] is not None
        self._restore(case.subject)
        damage(self.work / case.file, case.damage)
        outcome, result = self._run(case)
        verdict = "warned" if "warning: " in outcome.stderr else "same"
        if outcome.status:
            assert (outcome.status, outcome.stderr.count("error: ")) == (2, 1), outcome
            self._follow(outcome.stderr.partition("error: ")[2], case)
            (outcome, result), verdict = self._run(case), "advice worked"
            assert outcome.status == 0, outcome
        expected = self._expected[key]
        if result != expected:  # A log cannot be mended, and `info` shows the checkpoint before.
            is_log = case.file == "metrics.jsonl" and result[0] == expected[0]
            is_older = case.command == "info" and case.file.startswith("checkpoints")
            assert verdict == "warned", outcome
            assert is_log or is_older, outcome
        return verdict

    def _restore(self, subject):
        shutil.rmtree(self.work, ignore_errors=True)
        shutil.copytree(self.whole / subject, self.work)

    def _run(self, case):
        work, out = self.work, self.work.with_name("out")
        shutil.rmtree(out, ignore_errors=True)
        flags = self.flags.get(case.subject, ())
        arguments = {
            "resume": ("train", "--out", work),
            "same command": ("train", self.corpus, "--out", work, *flags),
            "eval": ("eval", work, self.text),
            "adapt": ("eval", work, self.text, "--adapt"),
            "generate": ("generate", work, *SAMPLING),
            "remember": ("generate", self.whole / "finished", "--memory", work / "m", *SAMPLING),
            "export": ("export", work, "--format", "fastweight", "--with-corpus", "--out", out),
            "info": ("info", work),
            "report": ("report", work),
        }[case.command]
        outcome = fastweight(*arguments, "--json")
        if outcome.status:
            return outcome, None
        if arguments[0] == "train":
            return outcome, (
                tensors(work),
                [log.read_bytes() for log in work.glob("metrics.jsonl")],
            )
        if case.command == "export":
            return outcome, fastweight_json("eval", out, self.text)
        facts = json.loads(outcome.stdout)
        return outcome, {name: facts[name] for name in facts if "second" not in name}

    def _follow(self, message, case):
        """Does only what the message says, and never restores a file from a backup."""
        path, followed = self.work / case.file, False
        if "Delete it" in message:
            assert str(path) in message
            path.unlink(missing_ok=True)
        if spare := re.search(r"Copy (\S+) to that name", message):
            followed = shutil.copy(spare[1], message.split()[0])
        elif command := re.search(r"fastweight ((?:prepare|train) [^`\n]+)", message):
            words = shlex.split(command[1])
            outcome = fastweight(*(self.corpus if word == "CORPUS" else word for word in words))
            assert outcome.status == 0, (message, outcome)
            followed = True
        elif re.search("another copy|[Ee]xport it again|--save-memory", message):
            if case.subject != "memory" or "another name" in message:
                shutil.rmtree(self.work)
            self.make(case.subject, self.work)
            followed = True
        assert followed, f"No advice to follow in: {message}"


def main(flips):
    verdicts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        sweep = Sweep(Path(folder))
        for case in sweep.cases(flips):
            if case.command == "report" and not (case.file.endswith("l") or "0" in case.damage):
                continue  # It is slow, and reads the other files as `eval` does.
            try:
                verdicts[sweep.judge(case)] += 1
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    raise
                verdicts["FAILED"] += 1
                print(case, repr(error)[:700], flush=True)
    print(dict(verdicts))
    return verdicts["FAILED"] > 0


if __name__ == "__main__":
    sys.exit(main(flips=int(sys.argv[1]) if sys.argv[1:] else 2))
