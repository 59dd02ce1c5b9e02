"""Does the tasks of `against` in one checkout. Each line of input or output is one JSON value.

Another checkout's Python runs this file, so it uses only the public API.
"""

import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import fastweight

CURSORS, GENERATED = 40, 5000
load = functools.cache(fastweight.load)


def train(corpus: str, out: str, settings: dict) -> float:
    if settings.get("recall") == "off" and not hasattr(fastweight.Model, "recall"):
        del settings["recall"]  # That checkout has no recall to turn off.
    return fastweight.train(corpus, out, **settings).tokens_per_second


def losses(corpus: str, settings: dict) -> list[float]:
    with tempfile.TemporaryDirectory() as run:
        train(corpus, run, settings)
        records = Path(run, "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(record)["loss"] for record in records]


def training_speed(corpus: str, settings: dict) -> float:
    with tempfile.TemporaryDirectory() as run:
        return train(corpus, run, settings)


def speed_of_use(use: str, run: str, text: str) -> float:
    """Both checkouts do the same work, so its tokens need not be counted."""
    model, start = load(run), time.perf_counter()
    match use:
        case "eval":
            model.evaluate(text=text)
        case "score":
            list(model.score(text=text))
        case "generate":
            model.generate(text[:100], max_tokens=GENERATED, seed=0)
        case "suggest":
            for cursor in range(3000, 3000 + 23 * CURSORS, 23):
                model.suggest(text[:cursor], "\n" + text[cursor:][:2000].partition("\n")[2])
    return 1 / (time.perf_counter() - start)


def source() -> str:
    return str(Path(fastweight.__file__).parent)


if __name__ == "__main__":
    tasks = {each.__name__: each for each in (train, losses, training_speed, speed_of_use, source)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(tasks[name](*arguments)), flush=True)
