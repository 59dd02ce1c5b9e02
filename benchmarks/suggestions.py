"""Trains for a minute on each code base, and replays typing the files that were held out.

python -m benchmarks.suggestions WORK FOLDER:.EXTENSION[,.EXTENSION]...
"""

import collections
import dataclasses
import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np

import fastweight
from fastweight._inference.suggesting.line_lookup import LineLookup
from fastweight._inference.suggesting.typing_replay import draw_cursors, judge

HELD_OUT_ONE_IN = 8
CLOSER_OF = dict(zip("([{\"'", ")]}\"'", strict=True))


def split(folder: Path, extensions: list[str], work: Path) -> None:
    for path in folder.rglob("*"):
        if path.suffix in extensions and path.is_file():
            name = path.relative_to(folder).as_posix()
            is_trained = hashlib.sha256(name.encode()).digest()[0] % HELD_OUT_ONE_IN
            target = work / ("train" if is_trained else "test") / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def texts_in(folder: Path) -> list[str]:
    return [x.read_text(encoding="utf-8") for x in sorted(folder.rglob("*")) if x.is_file()]


def closers(line: str) -> str | None:
    """What an editor would have put after the cursor, or None if the line closes too much."""
    awaited = ""
    for mark in re.findall(r"\\.|.", line):
        if mark == awaited[:1]:
            awaited = awaited[1:]
        elif awaited[:1] not in ('"', "'"):
            if mark in ")]}":
                return None
            awaited = CLOSER_OF.get(mark, "") + awaited
    return awaited


def by_tenth(cursors, suggestions) -> dict:
    tenths = collections.defaultdict(list)
    for cursor, each in zip(cursors, suggestions, strict=True):
        if line := each.text.partition("\n")[0].rstrip():
            is_right = cursor.hidden.startswith(line)
            tenths[min(9, int(10 * each.confidence))].append((each.confidence, is_right))
    return {
        tenth: [len(pairs), *np.mean(pairs, 0).round(3).tolist()]
        for tenth, pairs in sorted(tenths.items())
    }


def inside_brackets(model, cursors) -> dict:
    shown = right = unbalanced = 0
    for cursor in cursors:
        typed = cursor.prefix.rpartition("\n")[2]
        if closing := closers(typed):
            text = model.suggest(cursor.prefix, closing + cursor.suffix).text
            shown += bool(text)
            right += bool(text) and cursor.hidden.startswith(text)
            unbalanced += closers(typed + text + closing) != ""
    return {"shown": shown, "right": right, "unbalanced": unbalanced}


def after_indentation(cursors, suggestions) -> dict:
    pairs = zip(cursors, suggestions, strict=True)
    texts = [x.text for at, x in pairs if x.text and at.prefix.rpartition("\n")[2].isspace()]
    return {"shown": len(texts), "begin with white space": sum(x[0].isspace() for x in texts)}


def at_the_end_of_the_file(model, cursors) -> dict:
    """With nothing below the cursor, where further lines can be judged too."""
    suggestions, several, right = [], 0, 0
    for cursor in cursors:
        suggestions.append(text := model.suggest(cursor.prefix).text)
        several += "\n" in text
        right += "\n" in text and (cursor.hidden + cursor.suffix).startswith(text)
    figures = dataclasses.asdict(judge(cursors, suggestions))
    return figures | {"of several lines": several, "of those right": right}


def measure(work: Path) -> dict:
    if not (work / "run").exists():
        fastweight.train(work / "train", work / "run", time="60s")
    model, lookup = fastweight.load(work / "run"), LineLookup(texts_in(work / "train"))
    cursors = draw_cursors(texts_in(work / "test"))
    results = {"line lookup": judge(cursors, [lookup.suggest(x.prefix) for x in cursors])}
    for name, least in (("default", None), ("whole lines", 0)):
        suggestions = [model.suggest(x.prefix, x.suffix, least) for x in cursors]
        results[name] = judge(cursors, [each.text for each in suggestions])
        results[f"{name}: count, confidence and right by tenth"] = by_tenth(cursors, suggestions)
        results[f"{name}: after indentation"] = after_indentation(cursors, suggestions)
    results["inside brackets"] = inside_brackets(model, cursors)
    results["nothing below"] = at_the_end_of_the_file(model, cursors)
    return results


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        folder, _, extensions = argument.rpartition(":")
        work = Path(sys.argv[1], Path(folder).name)
        split(Path(folder), extensions.split(","), work)
        print(json.dumps({work.name: measure(work)}, default=dataclasses.asdict), flush=True)
