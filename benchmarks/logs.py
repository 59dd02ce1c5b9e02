"""`score --log` on the second half of a log, beside Drain3 and a search for unseen words."""

import calendar
import collections
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastweight
from benchmarks.bench import QUICK_STEPS, Bench
from benchmarks.commands import FASTWEIGHT
from benchmarks.page import Table, spread

GATE_STATUS = 3
WORD, SPACED = r"[\w.-]+", r"\S+"
DATE_NAMES = {*calendar.day_abbr, *calendar.month_abbr}


class Alarms(NamedTuple):
    false: int
    known_lines: int
    found: int
    new_kinds: int


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def halves(items: list) -> tuple[list, list]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def unseen_words(normal: list[str], watched: list[str], word: str) -> list[list[bool]]:
    """For each line, whether each of its words is new. It ignores dates and ids."""

    def words(line: str) -> list[str]:
        found = re.findall(word, line)
        return [x for x in found if not (re.search(r"\d", x) or x.strip("[") in DATE_NAMES)]

    seen = {word for line in normal for word in words(line)}
    return [[word not in seen for word in words(line)] for line in watched]


def new_to_drain(normal: list[str], watched: list[str]) -> list[bool]:
    """Whether each line fits none of the templates that Drain3 mines from the normal ones."""
    from drain3.drain import Drain

    drain, names = Drain(), "|".join(filter(None, DATE_NAMES))
    variable = re.compile(rf"[\w.-]*\d[\w.-]*|\b(?:{names})\b")
    for line in normal:
        drain.add_log_message(variable.sub("<N>", line))
    return [drain.match(variable.sub("<N>", line), "fallback") is None for line in watched]


def watch(
    bench: Bench, normal: list[str], watched: list[str], seed: int = 0
) -> tuple[list[dict], list[dict]]:
    """Train with no flags. Give what `--fail-above p99` says of each line, and the `--alerts`."""
    with tempfile.TemporaryDirectory() as folder:
        run, normal_log, watched_log = (Path(folder, x) for x in ("run", "good.log", "app.log"))
        for path, lines in ((normal_log, normal), (watched_log, watched)):
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        pause = {"stop_after": QUICK_STEPS} if bench.is_quick else {}
        fastweight.train(normal_log, run, seed=seed, **pause)
        return score(run, watched_log, "--fail-above", "p99"), score(run, watched_log, "--alerts")


def score(run: Path, log: Path, *flags: str) -> list[dict]:
    command = [sys.executable, *FASTWEIGHT, "score", run, log, "--log", "--jsonl", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, GATE_STATUS):
        raise RuntimeError(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def count_alarms(alarmed: list[bool], kinds: list[str], known: set[str]) -> Alarms:
    """A new kind is found if any of its lines alarms."""
    lines = list(zip(kinds, alarmed, strict=True))
    on_known = [has_alarmed for kind, has_alarmed in lines if kind in known]
    found = {kind for kind, has_alarmed in lines if has_alarmed} - known
    return Alarms(sum(on_known), len(on_known), len(found), len(set(kinds) - known))


def alarms(bench: Bench) -> Table:
    logs, methods = sorted(bench.logs.glob("*.log")), collections.defaultdict(list)
    if not logs:
        raise FileNotFoundError(f"{bench.logs} has no .log file.")
    for log in logs[: bench.scaled(len(logs), 2)]:
        normal, watched = halves(read_lines(log))
        known, kinds = halves(read_lines(log.with_suffix(".kinds")))
        lines, alerts = watch(bench, normal, watched)
        alerted = {alert["number"] for alert in alerts if alert["count"] == 1}
        for name, alarmed in (
            ("`--fail-above p99`", [line["above"] for line in lines]),
            ("`--alerts`", [line["number"] in alerted for line in lines]),
            ("Any unseen word", list(map(any, unseen_words(normal, watched, WORD)))),
            ("The same, split at spaces", list(map(any, unseen_words(normal, watched, SPACED)))),
            ("Drain3", new_to_drain(normal, watched)),
        ):
            methods[name].append(count_alarms(alarmed, kinds, set(known)))
    table = [["Alarm", "False alarms", "Median log", "Worst log", "New kinds found"]]
    for name, counts in methods.items():
        total = Alarms(*map(sum, zip(*counts, strict=True)))
        each = [count.false / count.known_lines for count in counts]
        shares = (total.false / total.known_lines, np.median(each), max(each))
        table.append([name, *(f"{x:.1%}" for x in shares), f"{total.found} of {total.new_kinds}"])
    return table


def auroc(scores: list[float], is_alert: list[bool]) -> float:
    values, alerts = np.array(scores, float), np.array(is_alert)
    return float((np.sign(values[alerts, None] - values[~alerts]).mean() + 1) / 2)


def ranking(bench: Bench) -> Table:
    """The first field of each of BGL's lines is its label, which is `-` unless it is an alert."""
    earlier, later = halves([line.split(" ", 1) for line in read_lines(bench.bgl)])
    normal = [text for label, text in earlier if label == "-"]
    watched, is_alert = [text for _, text in later], [label != "-" for label, _ in later]
    ours = [
        auroc([line["bits_per_byte"] for line in watch(bench, normal, watched, seed)[0]], is_alert)
        for seed in range(bench.scaled(3, 1))
    ]
    unseen = unseen_words(normal, watched, SPACED)  # It does better here than WORD.
    counts, shares = list(map(sum, unseen)), [sum(each) / max(1, len(each)) for each in unseen]
    return [
        ["Ranking", "AUROC"],
        ["`score --log`", spread(ours, ".3f")],
        ["Number of unseen words", f"{auroc(counts, is_alert):.3f}"],
        ["Share of unseen words", f"{auroc(shares, is_alert):.3f}"],
    ]
