"""What a user waits for when `lsp` opens a folder, trains beside them, and follows a checkout."""

import itertools
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from benchmarks.bench import Bench
from benchmarks.commands import seconds_of
from benchmarks.corpora import files_in, read_texts
from benchmarks.page import Table, by_column
from fastweight._api.typing_trial import Cursor, draw_cursors
from tests.support.editor import Editor, eventually

REQUESTS, SECONDS_BETWEEN_KEYS, IDLE_SECONDS = 300, 0.05, 20
CHECKOUTS, CHECKED_OUT_BYTES = {"wombatden": 200, "quokkaherd": 2000}, 2000


def lay_out(bench: Bench, size: int) -> Path:
    """The library's files up to this size, and cyclopts' if they do not suffice."""
    root = bench.work / f"project-{size}"
    for path in [*files_in(bench.library.train), *files_in(bench.cyclopts.train)]:
        if size > 0:
            (target := root / path.relative_to(bench.work)).parent.mkdir(
                parents=True, exist_ok=True
            )
            size -= shutil.copyfile(path, target).stat().st_size
    return root


def seconds_until(condition: Callable[[], object]) -> float:
    return seconds_of(lambda: eventually(condition, 1200))


def opened(root: Path, cache: Path, cursors: list[Cursor]) -> tuple[Editor, float]:
    """With the time from starting the process to its first suggestion that is not empty."""
    began, editor, turns = time.perf_counter(), Editor([root], cache), itertools.cycle(cursors)
    eventually(lambda: editor.suggest(root / "new.py", (x := next(turns)).prefix, x.suffix))
    return editor, time.perf_counter() - began


def latencies(editor: Editor, root: Path, cursors: list[Cursor]) -> list[float]:
    """Each cursor is on another line, so nothing that the server has read serves again."""
    times = []
    for _, prefix, _, suffix in cursors:
        times.append(seconds_of(lambda: editor.suggest(root / "new.py", prefix, suffix)))  # noqa: B023
        time.sleep(SECONDS_BETWEEN_KEYS)
    return times


def seconds_to_recall(editor: Editor, root: Path, files: dict[Path, str], word: str) -> float:
    """From the last write. That file alone has a name, which the model must then complete."""
    *_, last = files
    call = f"settings = load_{word}_settings(path)\n"
    for path, text in (files | {last: files[last] + 3 * call}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return seconds_until(lambda: word[3:] in editor.suggest(root / "new.py", call[:19]))


def checkout(folder: Path, text: str, count: int) -> dict[Path, str]:
    places = np.linspace(0, len(text) - CHECKED_OUT_BYTES, count).astype(int)
    return {folder / f"{x % 40}" / f"{x}.py": text[x : x + CHECKED_OUT_BYTES] for x in places}


def figures_of(bench: Bench, size: int) -> dict[str, object]:
    root, cache = lay_out(bench, size), bench.work / "cache"
    cursors = draw_cursors(read_texts(bench.library.held_out), bench.scaled(REQUESTS, 5))
    editor, first = opened(root, cache, cursors)
    with editor:
        eventually(lambda: any("better" in each.get("title", "") for each in editor.progress))
        began, times = time.perf_counter(), latencies(editor, root, cursors)
        if not (editor.trainers() or bench.is_quick):
            raise RuntimeError("The training ended before the typing did.")
        eventually(lambda: editor.has_said("a full model") or bench.is_quick, 1200)
        training = time.perf_counter() - began
    editor, second = opened(root, cache, cursors)
    with editor:
        server, text = psutil.Process(editor.process.pid), "".join(read_texts(root))
        full = latencies(editor, root, cursors)
        time.sleep(2)
        busy, mebibytes = sum(server.cpu_times()[:2]), server.memory_info().rss >> 20
        time.sleep(idle := bench.scaled(IDLE_SECONDS, 1))
        busy = (sum(server.cpu_times()[:2]) - busy) / idle
        saved = seconds_to_recall(editor, root, {root / "saved.py": ""}, "zebrafinch")
        checkouts = [
            seconds_to_recall(editor, root, checkout(root / word, text, count), word)
            for word, count in CHECKOUTS.items()
        ]
    return {
        "First suggestion, s": f"{first:.1f}",
        "On a second opening, s": f"{second:.1f}",
        "The better model takes, s": f"{training:.0f}",
        "Meanwhile, median and 95%, ms": "{:.0f}, {:.0f}".format(
            *1000 * np.percentile(times, (50, 95))
        ),
        "Afterwards, ms": "{:.0f}, {:.0f}".format(*1000 * np.percentile(full, (50, 95))),
        "A save is recalled after, s": f"{saved:.1f}",
        "{:,} and {:,} new files of 2 kB, s".format(*CHECKOUTS.values()): ", ".join(
            f"{each:.1f}" for each in checkouts
        ),
        "Idle, share of a core": f"{busy:.2%}",
        "Server, MiB": mebibytes,
    }


def measure(bench: Bench) -> Table:
    return by_column("Folder", {f"{x} MB": figures_of(bench, x * 10**6) for x in (1, 10)})
