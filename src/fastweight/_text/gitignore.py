"""Decides what a tree's .gitignore files leave out, and what the flags in their syntax match."""

import contextlib
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dulwich.ignore import Pattern, read_ignore_patterns
from dulwich.wildmatch import MalformedPattern

from fastweight._progress import log

_KEEPS_THE_FOLDER = re.compile(rb"!/?(\.git|\.keep|readme)", re.IGNORECASE)


class Rules(NamedTuple):
    """One folder's. A path below the root reads `prefix + path[skip:]` from where it stands."""

    patterns: list[Pattern]
    prefix: str = ""
    skip: int = 0


def is_ignored(relative: str, rules: list[Rules]) -> bool:
    """Whether the entry itself is ignored, whatever its parents are. A folder ends in "/"."""
    for patterns, prefix, skip in reversed(rules):  # The nearest file that has a say decides.
        path = os.fsencode(prefix + relative[skip:].removesuffix("/"))
        for pattern in reversed(patterns):
            if pattern.matches(path, relative.endswith("/")):
                return pattern.is_exclude
    return False


def rules_of(folder: Path, prefix: str) -> list[Rules]:
    """The rules of a folder at `prefix` below the root."""
    patterns = _read_patterns(folder)
    rules = [Rules(patterns, skip=len(prefix))]
    # "*" and "!.gitignore" keep a data folder in git without its data. Naming it overrides that.
    is_placeholder = is_ignored(prefix + "any file", rules) and all(
        pattern.is_exclude or _KEEPS_THE_FOLDER.match(bytes(pattern)) for pattern in patterns
    )
    return [] if is_placeholder and not prefix else rules


def inherited_rules(root: Path) -> list[Rules]:
    """Those from the top of the repository down to the root's parent."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    below = [folder for folder in (root, *root.parents) if top in folder.parents]
    rules: list[Rules] = []
    prefix = ""
    for folder in reversed(below):
        rules.append(Rules(_read_patterns(folder.parent), skip=len(prefix)))
        prefix += f"{folder.name}/"
        # Corpora are often kept out of git, by "data/" or "data/*". Naming one overrides that.
        if is_ignored(prefix, rules):
            return []
    rules = [Rules(patterns, prefix[skip:]) for patterns, _, skip in rules]
    return [] if is_ignored("any file", rules) else rules


def _read_patterns(folder: Path) -> list[Pattern]:
    patterns = []
    for path in filter(os.path.isfile, (folder / ".git/info/exclude", folder / ".gitignore")):
        with contextlib.suppress(OSError):
            file = io.BytesIO(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
            for line in read_ignore_patterns(file):
                with contextlib.suppress(MalformedPattern):  # In git, it matches nothing.
                    patterns.append(Pattern(line))
    return patterns


class Globs:
    """The values of one flag. A pattern that matches a folder speaks for all that is in it."""

    def __init__(self, globs: Sequence[str], flag: str) -> None:
        self.are_given = bool(globs)
        self._patterns = []
        for glob in globs:
            try:
                self._patterns.append(Pattern(os.fsencode(glob.removeprefix("./"))))
            except MalformedPattern:
                log.warning("%s %r is malformed, so it matches nothing.", flag, glob)

    def match(self, relative: str) -> bool:
        if not self.are_given:
            return False
        path = os.fsencode(relative.replace(os.sep, "/").removeprefix("./").strip("/"))
        parents = [(path[: slash.start()], True) for slash in re.finditer(b"/", path)]
        return self._match_any([(path, relative.endswith("/")), *parents])

    def match_itself(self, relative_file: str) -> bool:
        return self.are_given and self._match_any([(os.fsencode(relative_file), False)])

    def _match_any(self, entries: Iterable[tuple[bytes, bool]]) -> bool:
        for pattern in reversed(self._patterns):
            if any(pattern.matches(path, is_folder) for path, is_folder in entries):
                return pattern.is_exclude
        return False
