"""Decides what the .gitignore files of a tree leave out, one entry at a time, as git does."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

# pathspec lets a pattern that matches a folder speak for all that is in it, which git does not:
# "!*/" only lets git look inside. So paths and patterns get a last part that no name can be.
_FILE, _FOLDER, _EITHER = "/\0file", "/\0folder", "/\0*"
_KEEPS_THE_FOLDER = re.compile(r"!/?(\.git|\.keep|readme)", re.IGNORECASE)


class Rules(NamedTuple):
    """One .gitignore. A path below the root reads `prefix + path[skip:]` from where it stands."""

    spec: GitIgnoreSpec
    prefix: str = ""
    skip: int = 0


def is_ignored(relative: str, rules: list[Rules]) -> bool:
    """Whether the entry itself is ignored, whatever its parents are. A folder ends in "/"."""
    for spec, prefix, skip in reversed(rules):  # The nearest file that has a say decides.
        path = prefix + relative[skip:]
        marked = path[:-1] + _FOLDER if path.endswith("/") else path + _FILE
        if (verdict := spec.check_file(marked).include) is not None:
            return verdict
    return False


def rules_of(folder: Path, prefix: str) -> list[Rules]:
    """The rules of a folder at `prefix` below the root."""
    lines = _read_lines(folder)
    rules = [Rules(_compile(lines), skip=len(prefix))]
    # "*" and "!.gitignore" keep a data folder in git without its data. Naming it overrides that.
    is_placeholder = is_ignored(prefix + "any file", rules) and all(
        _KEEPS_THE_FOLDER.match(line) for line in lines if line.startswith("!")
    )
    return [] if is_placeholder and not prefix else rules


def inherited_rules(root: Path) -> list[Rules]:
    """The .gitignore files from the top of the repository down to the root's parent."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    below = [folder for folder in (root, *root.parents) if top in folder.parents]
    rules: list[Rules] = []
    prefix = ""
    for folder in reversed(below):
        rules.append(Rules(_compile(_read_lines(folder.parent)), skip=len(prefix)))
        prefix += f"{folder.name}/"
        # Corpora are often kept out of git, by "data/" or "data/*". Naming one overrides that.
        if is_ignored(prefix, rules):
            return []
    rules = [Rules(spec, prefix[skip:]) for spec, _, skip in rules]
    return [] if is_ignored("any file", rules) else rules


def _read_lines(folder: Path) -> list[str]:
    try:
        text = os.fsdecode((folder / ".gitignore").read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError:
        return []
    lines = (re.sub(r"(?<!\\) +$", "", line) for line in text.splitlines())
    return [line for line in lines if line.strip("!/") and not line.startswith("#")]


def _compile(lines: list[str]) -> GitIgnoreSpec:
    patterns: list[Any] = []
    for line in lines:
        try:
            patterns += GitIgnoreSpec.from_lines([_for_one_entry(line)]).patterns
        except ValueError:
            continue  # Git passes over an invalid pattern too.
    return GitIgnoreSpec(patterns)


def _for_one_entry(line: str) -> str:
    glob = line.removeprefix("!").removesuffix("/")
    if "/" not in glob:
        glob = f"**/{glob}"
    if glob.endswith("/**"):
        glob += "/*"  # What is inside, and not the folder itself.
    return "!" * line.startswith("!") + glob + (_FOLDER if line.endswith("/") else _EITHER)
