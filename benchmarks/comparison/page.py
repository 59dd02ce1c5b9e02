"""Puts new figures into a copy of the manual's page, and draws its plot."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.comparison.trials import CONTEXTS, best

PAGE = Path(__file__).parents[2] / "docs" / "comparison.md"
LOSSES = [(length, corpus) for length in ("time", "tokens") for corpus in ("prose", "code")]


def spread(values: Iterable[float], spec: str) -> str:
    values = sorted(values)
    return f"{statistics.median(values):{spec}} ({values[0]:{spec}}–{values[-1]:{spec}})"


def column(runs: list[dict], key: str) -> list:
    return [run[key] for run in runs]


def table(header: Sequence[str], rows: dict[str, list[str]]) -> str:
    lines = [["Pattern", *header], *([f"`{name}`", *cells] for name, cells in rows.items())]
    first, *rest = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([first, "|---" * (1 + len(header)) + "|", *rest])


def by_position(runs: list[dict]) -> list[float]:
    return list(map(statistics.median, zip(*column(runs, "by_position"), strict=True)))


def tables(figures: dict, hardware: dict) -> dict[str, str]:
    patterns, tokens, speed = figures["speed"], figures["tokens"], figures["speed"]

    def losses(pattern: str) -> list[str]:
        runs = (figures[length][corpus][pattern] for length, corpus in LOSSES)
        return [spread(column(each, "nats_per_byte"), ".3f") for each in runs]

    def costs(pattern: str) -> list[str]:
        runs = speed[pattern]
        return [
            *(
                spread((round(x, -2) for x in column(runs, key)), ",.0f")
                for key in ("training", "decoding")
            ),
            f"{runs[0]['state_bytes'] / 1024:.0f} KiB",
            f"{tokens['prose'][pattern][0]['parameters']:,}",
        ]

    def tuned(scores: dict) -> list[str]:
        chosen, first = best(scores), next(iter(scores))
        return [str(chosen.window), str(chosen.lr), f"{scores[chosen]:.3f}", f"{scores[first]:.3f}"]

    positions = [f"{context:,} to {2 * context:,}" for context in CONTEXTS]
    return {
        "loss": table(
            [f"Equal {length}, {corpus}" for length, corpus in LOSSES],
            {p: losses(p) for p in patterns},
        ),
        **{
            f"position in {corpus}": table(
                positions, {p: [f"{x:.3f}" for x in by_position(runs[p])] for p in patterns}
            )
            for corpus, runs in tokens.items()
        },
        "recall": table(
            ["Values recalled"], {p: [spread(figures["recall"][p], ".1%")] for p in patterns}
        ),
        "costs": table(
            ["Training, tokens/s", "Decoding, tokens/s", "State", "Parameters"],
            {p: costs(p) for p in patterns},
        ),
        "tuning": table(
            ["Best window", "Best rate", "Score", "Score of the first setting"],
            {pattern: tuned(scores) for pattern, scores in figures["tuning"].items()},
        ),
        "hardware": "The figures are from {threads} threads of an {processor} with the {kernels} "
        "kernels, training in {precision}, under {system} and torch {torch}.".format(**hardware),
    }


def plot(figures: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    for row, corpus in zip(figure.subplots(2, 3), figures["tokens"], strict=True):
        for axes, length in zip(row, ("time", "tokens"), strict=False):
            runs = figures[length][corpus]
            for place, own in enumerate(runs.values()):
                axes.plot(column(own, "nats_per_byte"), [place] * len(own), "o", alpha=0.7)
            axes.set_yticks(range(len(runs)), list(runs) if length == "time" else [""] * len(runs))
            axes.set(title=f"{corpus.capitalize()}, equal {length}", xlabel="nats per byte")
            axes.invert_yaxis()
        for pattern, own in figures["tokens"][corpus].items():
            row[2].plot(CONTEXTS[1:], by_position(own)[1:], marker=".", label=pattern)
        row[2].set(xscale="log", xlabel="tokens read, at least", ylabel="nats per byte")
        row[2].set_title(f"{corpus.capitalize()}, by position")
        row[2].set_xticks(CONTEXTS[1:], map(str, CONTEXTS[1:]))
        row[2].minorticks_off()
    figure.savefig(path, dpi=90)


def write(figures: dict, hardware: dict, folder: Path) -> None:
    """Each table goes between the comment that names it and the next `<!-- end -->`."""
    made = tables(figures, hardware)
    text = re.sub(
        r"<!-- ([a-z ]+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{made[found[1]]}\n\n<!-- end -->",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    (folder / PAGE.name).write_text(text, encoding="utf-8")
    plot(figures, folder / PAGE.with_suffix(".png").name)
