"""What a model completes from far back in its prompt, and whether its samples fall into loops."""

import random
import re

import fastweight
from benchmarks.bench import Bench
from benchmarks.corpora import Corpus, read_texts
from benchmarks.page import Table, by_column

DISTANCES = (100, 1000, 10_000, 50_000)
"""In characters, as are the next two."""
LEAD_IN, PROMPT = 600, 2000
CODE_LINES = (
    *('{key}_owner = "{name}"\n', "{key}_port = {number}\n"),
    *('    "{key}": {number},\n', 'register("{key}", handler={name})\n'),
)
PROSE_LINES = ("The heir of {Key} is {name}.\n", "The debt of {Key} is {number}.\n")
DECOYS = 3


def made_up_word(rng: random.Random) -> str:
    return "".join(rng.choice("bcdfghklmnprstvz") + rng.choice("aeiou") for _ in range(4))


def made_up_line(form: str, rng: random.Random) -> tuple[str, str]:
    """The line, and its value."""
    key, name, number = made_up_word(rng), made_up_word(rng).title(), rng.randrange(10**4, 10**5)
    line = form.format(key=key, Key=key.title(), name=name, number=number)
    return line, name if "{name}" in form else str(number)


def completes_planted(
    model: fastweight.Model, text: str, form: str, distance: int, decoys: int, rng: random.Random
) -> bool:
    """A line, `distance` characters of held-out text, and the same line up to its value.

    Decoys are later lines of the same form, with other keys and values.
    """
    (line, value), start = made_up_line(form, rng), rng.randrange(LEAD_IN, len(text) - distance)
    between = [f"{each}\n" for each in text[start : start + distance].splitlines()]
    for _ in range(decoys):
        between.insert(rng.randrange(len(between) + 1), made_up_line(form, rng)[0])
    prompt = f"{text[start - LEAD_IN : start]}\n{line}{''.join(between)}{line.partition(value)[0]}"
    return re.match(r"\w*", model.generate(prompt, temperature=0, max_tokens=12))[0] == value


def loops(pieces: list[str]) -> bool:
    """Whether over half of a sample's 4-grams are repeats. A piece is nearly always one token."""
    grams = list(zip(pieces, pieces[1:], pieces[2:], pieces[3:], strict=False))
    return 2 * len(set(grams)) < len(grams)


def figures_of(bench: Bench, corpus: Corpus, forms: tuple[str, ...]) -> dict[str, object]:
    model, text = fastweight.load(bench.train(corpus).run), "".join(read_texts(corpus.held_out))
    trials = [(form, distance) for form in forms for distance in DISTANCES]
    trials *= bench.scaled(160 // len(trials), 1)
    rng, samples = random.Random(0), bench.scaled(40, 2)

    def completed(decoys: int) -> str:
        right = sum(completes_planted(model, text, *trial, decoys, rng) for trial in trials)
        return f"{right / len(trials):.0%}"

    starts = (seed * (len(text) - PROMPT) // samples for seed in range(samples))
    return {
        "Values completed": completed(0),
        f"Among {DECOYS} similar lines": completed(DECOYS),
        f"Samples that loop, of {samples}": sum(
            loops(list(model.stream(text[start : start + PROMPT], seed=seed)))
            for seed, start in enumerate(starts)
        ),
    }


def measure(bench: Bench) -> Table:
    cases = ((bench.plays, PROSE_LINES), (bench.novel, PROSE_LINES), (bench.library, CODE_LINES))
    return by_column("Count", {x.name: figures_of(bench, x, forms) for x, forms in cases})
