"""Typing through a long file with `lsp --base`, and one pass of the base beside its limit."""

import time

import numpy as np
import psutil
import torch

import fastweight
from benchmarks.bench import BASE, Bench
from benchmarks.commands import seconds_of
from benchmarks.corpora import read_texts
from benchmarks.page import Table, by_column
from fastweight._api.typing_trial import Cursor, judge
from fastweight._ops import kernels
from tests.support.editor import Editor, eventually

SECONDS_BETWEEN_KEYS, KEYS_IN_A_ROW, PLACES = 0.05, 100, 20


def typed(text: str, places: int) -> list[Cursor]:
    """Key by key from places all through the text. An editor types the indentation itself."""
    cursors = []
    for start in np.linspace(0, len(text), places, endpoint=False).astype(int):
        at, stop = text.rfind("\n", 0, start) + 1, len(cursors) + KEYS_IN_A_ROW
        while len(cursors) < stop and (end := text.find("\n", at)) >= 0:
            line = text[at:end]
            for column in range(len(line) - len(line.lstrip()), len(line)):
                cursors.append(Cursor(0, text[: at + column], line[column:], text[end:]))
            at = end + 1
        del cursors[stop:]
    return cursors


def figures(bench: Bench, cursors: list[Cursor], *flags: str) -> dict[str, object]:
    root, times, texts, sizes = bench.cyclopts.train, [], [], []
    with Editor([root], bench.work / "cache", *flags) as editor:
        eventually(lambda: editor.has_said("a full model"), 1200)
        eventually(lambda: not flags or editor.has_said("too, for"), 1200)
        for _, prefix, _, suffix in cursors:
            began = time.perf_counter()
            texts.append(editor.suggest(root / "new.py", prefix, suffix))
            times.append(time.perf_counter() - began)
            sizes.append(psutil.Process(editor.process.pid).memory_info().rss >> 20)
            time.sleep(SECONDS_BETWEEN_KEYS)
    result = judge(cursors, texts)
    return {
        "Median and 95%, ms": "{:.0f}, {:.0f}".format(*1000 * np.percentile(times, (50, 95))),
        "Right, and saved": f"{result.right:.0%}, {result.saved:.1%}",
        "MiB halfway, and at most": f"{sizes[len(sizes) // 2]}, {max(sizes)}",
    }


def measure(bench: Bench) -> Table:
    text = max(read_texts(bench.cyclopts.held_out), key=len)
    cursors = typed(text, bench.scaled(PLACES, 1))
    columns = {"`lsp`": (), "`lsp --base`": ("--base", BASE)}
    return by_column("", {name: figures(bench, cursors, *x) for name, x in columns.items()})


def passes(bench: Bench) -> Table:
    """With the logits of every token. The bare loop only streams as many bytes, and multiplies."""
    network = fastweight.load(bench.train_on_base().run)._network
    base, rng = network._base, np.random.default_rng(0)
    weights, total = (
        torch.ones(network.shape.base_parameters, dtype=torch.int8),
        torch.zeros(torch.get_num_threads()),
    )
    context = rng.integers(network.shape.vocab_size, size=1024)

    def one_pass(before: int, count: int) -> None:
        text = np.append(context[:before], rng.integers(network.shape.vocab_size, size=count))
        base.logits(base.tree.hidden([text], [count]))

    ways = {
        "The bare loop": lambda count: kernels.call(
            "int8_loop", count, len(weights), weights, total
        ),
        "A pass at a text's start": lambda count: one_pass(1, count),
        "After 1,024 tokens": lambda count: one_pass(1024, count),
    }
    times = {(name, count): [] for name in ways for count in (1, 8)}
    for _ in range(bench.scaled(40, 2)):
        for name, count in times:
            times[name, count].append(seconds_of(lambda: ways[name](count)))  # noqa: B023
    rows = ([x, *(f"{1000 * np.median(times[x, n]):.1f}" for n in (1, 8))] for x in ways)
    return [["Milliseconds", "1 token", "8 tokens"], *rows]
