"""How well `score` finds lines planted in unseen modules, beside a byte n-gram model."""

import math
import random
import re
from pathlib import Path

import numpy as np
import torch

import fastweight
from benchmarks.corpora import print_figures, read_texts, sample_texts, temporary_split

SHORTEST = 20
"""Planted and ordinary lines alike count only from this many characters."""
PLANTED_SHARE = 0.05


class NGram:
    """Bytes predicted from up to `order - 1` before them, with Witten-Bell interpolation."""

    def __init__(self, data, order=7):
        self.order, self.tables = order, []
        for grams in self._grams(data):
            keys, counts = np.unique(grams, return_counts=True)
            contexts, first, kinds = np.unique(keys >> 8, return_index=True, return_counts=True)
            self.tables.append((keys, counts, contexts, np.add.reduceat(counts, first), kinds))

    def _grams(self, data):
        values = np.frombuffer(bytes(self.order) + data, np.uint8).astype(np.int64)
        grams = 0
        for back in range(self.order):
            grams = grams | values[self.order - back : len(values) - back] << 8 * back
            yield grams

    def line_surprises(self, text):
        data, probabilities = text.encode(), 1 / 256
        for grams, table in zip(self._grams(data), self.tables, strict=True):
            keys, counts, contexts, totals, kinds = table
            (count,) = look_up(grams, keys, counts)
            total, kind = look_up(grams >> 8, contexts, totals, kinds)
            probabilities = np.where(
                total, (count + kind * probabilities) / np.maximum(total + kind, 1), probabilities
            )
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        return [-line.mean() for line in np.split(np.log2(probabilities), ends) if len(line)]


def look_up(wanted, keys, *columns):
    places = keys.searchsorted(wanted).clip(max=len(keys) - 1)
    return [np.where(keys[places] == wanted, column[places], 0) for column in columns]


def foreign_lines():
    """C++ from the headers that come with torch, comments included."""
    headers = sorted((Path(torch.__file__).parent / "include" / "c10").rglob("*.h"))
    lines = {line.strip() for path in headers for line in path.read_text("utf-8").splitlines()}
    return sorted(line for line in lines if len(line) >= SHORTEST)


def plant(texts, change, rng):
    """The changed texts, and for each line True (planted), False or None (too short to count)."""
    changed, labels = [], []
    for text in texts:
        lines = text.removesuffix("\n").split("\n")
        for index, line in enumerate(lines):
            content = line.strip()
            if len(content) >= SHORTEST and rng.random() < PLANTED_SHARE:
                lines[index] = line.replace(content, change(content))
            labels.append(lines[index] != line if len(content) >= SHORTEST else None)
        changed.append("\n".join(lines) + "\n")
    return changed, labels


def auroc(scores, labels):
    pairs = list(zip(scores, labels, strict=True))
    planted, ordinary = (np.array([x for x, y in pairs if y is label]) for label in (True, False))
    return float((np.sign(planted[:, None] - ordinary).mean() + 1) / 2)


def measure(run: Path, characters=400_000) -> dict:
    with temporary_split() as (train, held_out):
        baseline = NGram("".join(read_texts(train)).encode())
        texts = sample_texts(held_out, characters, longest=math.inf)
    model, rng, foreign = fastweight.load(run), random.Random(0), foreign_lines()
    code = [line for line in foreign if not line.startswith(("//", "/*", "*"))]

    def shuffled(parts):
        return rng.sample(parts, len(parts))

    changes = {
        "code_swapped_in": lambda line: rng.choice(code),
        # Harder: a comment is English, as docstrings are.
        "code_or_comment_swapped_in": lambda line: rng.choice(foreign),
        "tokens_shuffled": lambda line: model._tokenizer.decode(
            shuffled(model._tokenizer.encode(line))
        ),
        # Harder: each name and symbol stays whole, with the space before it.
        "words_shuffled": lambda line: "".join(shuffled(re.findall(r" *(?:\w+|\S)", line))).strip(),
    }
    figures = {}
    for name, change in changes.items():
        changed, labels = plant(texts, change, rng)
        frozen, adapted = (
            [line.bits_per_byte for line in model.score(text=changed, adapt=adapt)]
            for adapt in (False, True)
        )
        figures[name] = {
            "planted": labels.count(True),
            "ordinary": labels.count(False),
            "auroc": auroc(frozen, labels),
            "adapted_auroc": auroc(adapted, labels),
            "n_gram_auroc": auroc(baseline.line_surprises("".join(changed)), labels),
        }
    return figures


if __name__ == "__main__":
    print_figures(measure)
