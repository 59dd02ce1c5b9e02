"""What a model completes from far back in its prompt, and whether its samples fall into loops."""

import io
import itertools
import keyword
import random
import re
import tokenize
from pathlib import Path

import fastweight
from benchmarks.corpora import read_texts

DISTANCES = (30, 300, 3000, 30_000)
TRIALS, DECOYS = 20, 3
CODE_LINES = {"name": '{key}_owner = "{value}"\n', "number": "{key}_port = {value}\n"}
PROSE_LINES = {
    "name": "The heir of {key} is {value}.\n",
    "number": "The debt of {key} is {value}.\n",
}
TYPED, SHORTEST_IDENTIFIER, IDENTIFIERS = 3, 5, 400
SAMPLES = 50


def made_up_word(rng: random.Random) -> str:
    return "".join(rng.choice("bcdfghklmnprstvz") + rng.choice("aeiou") for _ in range(4))


def completes_planted(model, ids, lines, kind, distance, decoys, rng) -> bool:
    """A line, `distance` tokens of held-out text, and the same line up to its value.

    Decoys are later lines of the same form, with other keys and values.
    """

    def draw() -> dict:
        name, number = made_up_word(rng).title(), str(rng.randrange(10_000, 100_000))
        key = made_up_word(rng) if lines is CODE_LINES else made_up_word(rng).title()
        return {"key": key, "value": name if kind == "name" else number}

    planted, line, start = draw(), lines[kind], rng.randrange(200, len(ids) - distance)
    before = model._tokenizer.decode(ids[start - 200 : start])
    between = model._tokenizer.decode(ids[start : start + distance]).splitlines()
    between = [f"{text}\n" for text in between]
    for _ in range(decoys):
        between.insert(rng.randrange(len(between) + 1), line.format(**draw()))
    asked = line.partition("{value}")[0].format(**planted)
    prompt = f"{before}\n{line.format(**planted)}{''.join(between)}{asked}"
    answer = model.generate(prompt, temperature=0, max_tokens=12)
    return re.match(r"\w*", answer)[0] == planted["value"]


def measure_planted(run: Path, test: Path) -> dict:
    model, rng = fastweight.load(run), random.Random(0)
    ids = model._tokenizer.encode("".join(read_texts(test)))
    lines = CODE_LINES if test.is_dir() else PROSE_LINES
    return {
        f"{decoys} decoys, of {2 * TRIALS}": {
            distance: sum(
                completes_planted(model, ids, lines, kind, distance, decoys, rng)
                for kind in lines
                for _ in range(TRIALS)
            )
            for distance in DISTANCES
        }
        for decoys in (0, DECOYS)
    }


def repeated_identifiers(text: str) -> list[tuple[int, str]]:
    """The place of each name in the code, not in a string or comment, that has come before."""
    line_starts, seen, found = [0, *itertools.accumulate(map(len, io.StringIO(text)))], set(), []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        name = token.string
        if token.type == tokenize.NAME and len(name) >= SHORTEST_IDENTIFIER:
            if name in seen and not keyword.iskeyword(name):
                found.append((line_starts[token.start[0] - 1] + token.start[1], name))
            seen.add(name)
    return found


def measure_identifiers(run: Path, test: Path) -> dict:
    model, ours, nearest = fastweight.load(run), 0, 0
    places = [(text, *each) for text in read_texts(test) for each in repeated_identifiers(text)]
    for text, at, name in random.Random(0).sample(places, IDENTIFIERS):
        answer = model.generate(text[: at + TYPED], temperature=0, max_tokens=24)
        ours += re.match(r"\w*", answer)[0] == name[TYPED:]
        nearest += re.findall(rf"\b{name[:TYPED]}\w+", text[:at])[-1] == name
    return {"of": IDENTIFIERS, "fastweight": ours, "nearest earlier word": nearest}


def measure_loops(run: Path, test: Path) -> dict:
    """Samples with the default settings, each after 2,000 characters of held-out text."""
    model, text, shares = fastweight.load(run), "".join(read_texts(test)), []
    for seed in range(SAMPLES):
        start = seed * (len(text) - 2000) // SAMPLES
        ids = model._tokenizer.encode(model.generate(text[start : start + 2000], seed=seed))
        grams = list(zip(ids, ids[1:], ids[2:], ids[3:], strict=False))
        shares.append(1 - len(set(grams)) / len(grams) if grams else 0.0)
    return {"of": SAMPLES, "over half": sum(x > 0.5 for x in shares), "highest share": max(shares)}


def measure(runs: dict[str, tuple[Path, Path, Path]]) -> dict:
    results = {}
    for name, (run, _, test) in runs.items():
        results[name] = {"planted": measure_planted(run, test), "loops": measure_loops(run, test)}
        if test.is_dir():
            results[name]["identifiers"] = measure_identifiers(run, test)
    return results
