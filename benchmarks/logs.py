"""How well `score --log` finds the alerts in BGL_2k.log, beside counting unseen words.

python -m benchmarks.logs BGL_2k.log
"""

import json
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

import fastweight
from benchmarks.anomalies import auroc

SEEDS = range(5)


def read_log(path: Path) -> list[tuple[str, bool]]:
    """Each line without its label, and whether it is an alert."""
    fields = (line.partition(" ") for line in path.read_text("utf-8").splitlines())
    return [(text, label != "-") for label, _, text in fields]


def words(line: str) -> list[str]:
    return [word for word in line.split() if not re.search(r"\d", word)]


def compare(train: list[tuple[str, bool]], test: list[tuple[str, bool]], seed: int) -> dict:
    normal = [text for text, is_alert in train if not is_alert]
    text, labels = "".join(f"{line}\n" for line, _ in test), [is_alert for _, is_alert in test]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "normal.log")
        corpus.write_text("".join(f"{line}\n" for line in normal), "utf-8")
        model = fastweight.load(fastweight.train(corpus, Path(scratch, "run"), seed=seed).run)
        scores = {
            name: [line.bits_per_byte for line in model.score(text=text, log=log)]
            for name, log in (("log", True), ("without_log", False))
        }
    seen = {word for line in normal for word in words(line)}
    unseen = [[word not in seen for word in words(line)] for line, _ in test]
    scores["unseen_words"] = [sum(each) for each in unseen]
    scores["share_of_unseen_words"] = [sum(each) / max(1, len(each)) for each in unseen]
    return {name: auroc(values, labels) for name, values in scores.items()}


def over_seeds(results: list[dict]) -> dict:
    columns = {name: [each[name] for each in results] for name in results[0]}
    return {name: {"mean": statistics.mean(x), "each": x} for name, x in columns.items()}


def measure(path: Path) -> dict:
    lines = read_log(path)
    half, at_random = len(lines) // 2, []
    for seed in SEEDS:
        chosen = set(random.Random(seed).sample(range(len(lines)), half))
        train, test = (
            [line for at, line in enumerate(lines) if (at in chosen) is side]
            for side in (True, False)
        )
        at_random.append(compare(train, test, seed))
    by_time = [compare(lines[:half], lines[half:], seed) for seed in SEEDS]
    return {"random_half": over_seeds(at_random), "by_time": over_seeds(by_time)}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1])), indent=2))
