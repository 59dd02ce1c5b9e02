"""Decides what a tree's .gitignore files leave out, and what the flags in their syntax match."""

import contextlib
import io
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dulwich.ignore import Pattern, read_ignore_patterns
from dulwich.wildmatch import MalformedPattern

from fastweight._errors import InputError
from fastweight._progress import log

_KEEPS_THE_FOLDER = re.compile(rb"!/?(\.git|\.keep|readme)", re.IGNORECASE)
_KEEPS_A_KIND = re.compile(rb"!(\*\*/)?\*\.(?!git|keep)")
_ANY_FILE = "\0any\0"  # Only a pattern for everything matches it.
_SECONDS_FOR_GIT = 30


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
    return own_rules(_read_files(folder), prefix, is_named=not prefix)


def own_rules(files: Iterable[bytes], prefix: str, is_named: bool) -> list[Rules]:
    """The rules in a folder's files, of which a later one overrules an earlier one."""
    rules = Rules(_parse(files), skip=len(prefix))
    # "*" and "!.gitignore" keep a data folder in git without its data. Naming it overrides that.
    if is_named and all(x.is_exclude or _KEEPS_THE_FOLDER.match(bytes(x)) for x in rules.patterns):
        return [_without_patterns_for(rules, [prefix + _ANY_FILE])]
    return [rules]


def inherited_rules(root: Path) -> list[Rules]:
    """Those from the top of the repository down to the root's parent.

    Corpora are often kept out of git, by "data/" or "data/*". Naming one overrides the patterns
    that do that, and no others.
    """
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules: list[Rules] = []
    folders, prefix, is_kept_out = [], "", False
    for folder in reversed([each for each in (root, *root.parents) if top in each.parents]):
        rules.append(Rules(_parse(_read_files(folder.parent)), skip=len(prefix)))
        folders.append(prefix := f"{prefix}{folder.name}/")
        is_kept_out = is_kept_out or is_ignored(prefix, rules)
    if is_kept_out or not any(_lists_kinds_to_keep(each.patterns) for each in rules):
        paths = [prefix + _ANY_FILE, *(folders if is_kept_out else ())]
        rules = [_without_patterns_for(each, paths) for each in rules]
    return [Rules(patterns, prefix[skip:]) for patterns, _, skip in rules]


def _lists_kinds_to_keep(patterns: list[Pattern]) -> bool:
    """As "*" with "!*/" and "!*.py" does. That is not aimed at any one folder."""
    lines = list(map(bytes, patterns))
    return b"*" in lines and any(map(_KEEPS_A_KIND.match, lines))


def _without_patterns_for(rules: Rules, paths: list[str]) -> Rules:
    def ignores_one(pattern: Pattern) -> bool:
        alone = [rules._replace(patterns=[pattern])]
        return any(is_ignored(path, alone) for path in paths if len(path) > rules.skip)

    return rules._replace(patterns=[each for each in rules.patterns if not ignores_one(each)])


def _read_files(folder: Path) -> Iterator[bytes]:
    of_git = _exclude_files(folder) if os.path.exists(folder / ".git") else []
    for path in filter(os.path.isfile, (*of_git, folder / ".gitignore")):
        try:
            yield path.read_bytes()
        except OSError as error:
            raise InputError(
                f"Cannot read {path}, which says what to leave out: {error.strerror}. Fix that."
            ) from error


def _exclude_files(top: Path) -> list[Path]:
    """The user's and then the repository's own. A later one overrules an earlier one."""
    git_folder = _followed(top / ".git", top / ".git")
    shared = _followed(git_folder, git_folder / "commondir")  # By all its work trees.
    return [top / _users_exclude_file(git_folder), shared / "info" / "exclude"]


def _followed(path: Path, pointer: Path) -> Path:
    """Where the file `pointer` leads, or `path` if there is no such file."""
    with contextlib.suppress(OSError):
        if pointer.is_file():
            target = os.fsdecode(pointer.read_bytes()).removeprefix("gitdir:").strip()
            return pointer.parent / target
    return path


def _users_exclude_file(git_folder: Path) -> str:
    """Only git knows all the places of its settings. Asking for one runs nothing else."""
    usual = os.path.join(os.getenv("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
    if (git := shutil.which("git")) is None:
        return os.path.expanduser(usual)
    command = [git, f"--git-dir={git_folder}", "config", "--path", "-z", "core.excludesFile"]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS_FOR_GIT
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise _unknown(git_folder, str(error)) from error
    if answer.returncode not in (0, 1):  # 1 means that it is not set.
        raise _unknown(git_folder, " ".join(answer.stderr.decode(errors="replace").split()))
    return os.fsdecode(answer.stdout[:-1]) if answer.stdout else os.path.expanduser(usual)


def _unknown(git_folder: Path, cause: str) -> InputError:
    return InputError(
        f"Cannot tell which files {git_folder} ignores, since git cannot read its settings "
        f"({cause}). Correct them."
    )


def _parse(files: Iterable[bytes]) -> list[Pattern]:
    patterns = []
    for content in files:
        for line in read_ignore_patterns(io.BytesIO(content.removeprefix(b"\xef\xbb\xbf"))):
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
