"""Replays a repository's last commits through running language servers, and types their lines.

Lines that a commit adds are typed before it is checked out. The buffer has the new text above the
cursor and the old text below the change. The figures are those of `eval --typing`.
"""

import argparse
import contextlib
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.page import markdown
from fastweight._api.typing_trial import Cursor, LineLookup, judge
from fastweight._text.read_options import ReadOptions
from fastweight._workspace.model_cache import Entry
from tests.support.editor import Editor, eventually

CURSORS_IN_A_COMMIT, SECONDS_TO_FOLLOW, TARGET = 20, 2, 0.95
FOLLOWING, AFRESH, STALE, LOOKUP = (
    "One server throughout",
    "Trained afresh at intervals, and following between",
    "Not following the tree",
    "Line lookup in the present tree",
)


def git(folder: Path, *arguments: object) -> str:
    command = ["git", "-C", folder, "-c", "core.quotePath=off", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")


def added_lines(tree: Path, commit: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """The file, its lines up to and with the new one, and those below."""
    span = "--no-renames", "HEAD", commit
    for name in git(tree, "diff", "--name-only", "--diff-filter=AM", *span).splitlines():
        new = git(tree, "show", f"{commit}:{name}").split("\n")
        old = (
            (tree / name).read_text("utf-8", "replace").split("\n")
            if (tree / name).exists()
            else []
        )
        patch = git(tree, "diff", "-U0", *span, "--", name)
        for hunk in re.findall(r"^@@ -(\d+),?(\d*) \+(\d+),?(\d*) @@", patch, re.MULTILINE):
            old_first, removed, first, added = (int(each or 1) for each in hunk)
            below = old[old_first + max(removed - 1, 0) :]
            for row in range(first, first + added):
                if len("".join(new[row - 1].split())) >= 4:
                    yield name, new[:row], below


def cursors_of(tree: Path, commit: str) -> Iterator[tuple[str, Cursor]]:
    lines, rng = list(added_lines(tree, commit)), random.Random(commit)
    for name, (*above, line), below in rng.sample(lines, min(len(lines), CURSORS_IN_A_COMMIT)):
        line = line.rstrip()
        indent = len(line) - len(line.lstrip())
        column = rng.randrange(indent + 1, len(line)) if rng.randrange(3) else indent
        prefix, suffix = "\n".join([*above, line[:column]]), "\n".join(["", *below])
        yield name, Cursor(0, prefix, line[column:], suffix)


def ready(tree: Path, cache: Path) -> Editor:
    editor = Editor([tree], cache)
    eventually(lambda: editor.has_said("a full model"), 3600)
    return editor


def with_model_of(cache: Path, tree: Path, work: Path) -> Path:
    """Another cache, in which `tree` has the same model."""
    (entry,) = cache.glob("*/*/*")
    other = Path(tempfile.mkdtemp(dir=work))
    name = Entry.of(str(tree), ReadOptions()).path.name
    shutil.copytree(entry, other / entry.relative_to(cache).with_name(name))
    return other


def lookups(tree: Path, cursors: list[tuple[str, Cursor]]) -> Iterator[str]:
    paths = (tree / name for name in git(tree, "ls-files").splitlines())
    texts = {x: x.read_text("utf-8", "replace") for x in paths if x.is_file()}
    lookup = LineLookup(texts.values())
    for name, cursor in cursors:
        with lookup.without(texts.get(tree / name) or "\0"):
            yield lookup.suggest(cursor.prefix)


def replay(source: Path, count: int, interval: int, work: Path) -> None:
    tree, frozen, cache = work / "tree", work / "frozen", work / "cache"
    git(work, "clone", source, tree)
    first, *commits = git(
        tree, "rev-list", "--first-parent", "--reverse", f"-{count + 1}", "HEAD"
    ).split()
    git(tree, "checkout", first)
    shutil.copytree(tree, frozen, ignore=shutil.ignore_patterns(".git"))
    typed, found, sizes = [], {name: [] for name in (FOLLOWING, AFRESH, STALE, LOOKUP)}, []
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as fresh:
        editors = {FOLLOWING: stack.enter_context(ready(tree, cache))}
        editors[AFRESH] = fresh.enter_context(ready(tree, with_model_of(cache, tree, work)))
        editors[STALE] = stack.enter_context(ready(frozen, with_model_of(cache, frozen, work)))
        for number, commit in enumerate(commits):
            if number and number % interval == 0:
                fresh.close()
                editors[AFRESH] = fresh.enter_context(ready(tree, work / f"cache-{number}"))
            checked_out, cursors = time.monotonic(), list(cursors_of(tree, commit))
            found[LOOKUP] += lookups(tree, cursors) if cursors else []
            time.sleep(max(0, checked_out + SECONDS_TO_FOLLOW - time.monotonic()))
            for name, cursor in cursors:
                typed.append(cursor)
                for kind, editor in editors.items():
                    path = (frozen if kind == STALE else tree) / name
                    found[kind].append(editor.suggest(path, cursor.prefix, cursor.suffix))
                    editor.close(path)
            git(tree, "checkout", commit)
            if (number + 1) % (interval // 2) == 0:
                sizes.append(psutil.Process(editors[FOLLOWING].process.pid).memory_info().rss >> 20)
                saved = ", ".join(f"{judge(typed, each).saved:.1%}" for each in found.values())
                print(f"{number + 1} commits: {saved} saved, in {sizes[-1]} MiB", flush=True)
        models = editors[FOLLOWING].has_said("a full model")
    figures = {kind: judge(typed, texts) for kind, texts in found.items()}
    rows = [[x, f"{y.shown:.1%}", f"{y.right:.1%}", f"{y.saved:.1%}"] for x, y in figures.items()]
    print(markdown([[f"{len(typed):,} cursors", "Shown", "Right", "Saved"], *rows]))
    print(f"The one server had {models} full models, and took {min(sizes)} to {max(sizes)} MiB.")
    ratio = figures[FOLLOWING].saved / figures[AFRESH].saved
    print(f"It saves {ratio:.1%} of what fresh models save. Target: {TARGET:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--commits", type=int, default=200)
    parser.add_argument("--interval", type=int, default=50, help="between fresh models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        replay(
            options.repository.resolve(), options.commits, options.interval, Path(work).resolve()
        )


if __name__ == "__main__":
    main()
