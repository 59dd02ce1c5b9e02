"""Finds the files that a list of paths stands for, in an order that no locale changes."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fastweight._errors import InputError
from fastweight._text.gitignore import Rules, inherited_rules, rules_of
from fastweight._text.read_options import TRAIN, ReadOptions
from fastweight._text.selection import (
    BY_EXCLUDE,
    Selection,
    apply_splits,
    rule_against_folder,
    split_named_in,
)
from fastweight._text.skip_log import SkipLog, UnreadableError
from fastweight._text.source import STDIN, Source
from fastweight._text.wording import printable

_LEADS_OUTSIDE = "a link to a folder outside the corpus, which is read only if you name it too"
_Folder = tuple[str, str, str, list[Rules]]
"""Its path as given, its real path, its path below the root, and the rules in force there."""


def find_sources(
    paths: Sequence[str | Path], options: ReadOptions, skip_log: SkipLog, avoid: Path | None = None
) -> list[Source]:
    """List each file once, however many paths or links lead to it. `avoid` is not entered."""
    walker = Walker(options, skip_log, [os.path.realpath(path) for path in paths])
    if avoid is not None:
        walker.seen.add(os.path.realpath(avoid))
    sources = [source for path in paths for source in walker.expand(os.fspath(path))]
    if options.splits is not None:
        _warn_of_named_splits(sources, skip_log)
    return sources


def _warn_of_named_splits(sources: list[Source], skip_log: SkipLog) -> None:
    """A shell's `data/*` names every split."""
    names = (os.path.basename(source.path) for source in sources if source.is_named)
    splits = {split: name for name in names if (split := split_named_in(name))}
    for split, name in splits.items():
        if split != TRAIN and TRAIN in splits:
            skip_log.doubt(
                "named splits",
                f"{name} looks like a {split} split, but is trained on because you named it. "
                "To keep the splits apart, give their folder.",
            )


class Walker:
    def __init__(self, options: ReadOptions, skip_log: SkipLog, roots: list[str]) -> None:
        self.seen: set[str] = set()
        self._options, self._skip_log, self._roots = options, skip_log, roots
        self._selection = Selection(options)

    def expand(self, path: str) -> list[Source]:
        if path == STDIN:
            return [Source(path, is_named=True)] if self._is_new(path) else []
        try:
            status = os.stat(path)
        except OSError as error:
            raise InputError(
                f"Cannot read {printable(path)}: {error.strerror}. Check the path."
            ) from error
        real = os.path.realpath(path)
        if stat.S_ISDIR(status.st_mode):
            files = dict(self._walk(path, real))
            return list(apply_splits(files, self._options, self._skip_log).values())
        is_excluded = self._selection.exclude.match(path)
        if rule := BY_EXCLUDE if is_excluded else self._selection.rule_against_secrets(path, real):
            self._skip_log.leave_out(rule, path)
            return []
        return [self._describe(path, path, status, is_named=True)] if self._is_new(real) else []

    def entries_to_visit(
        self, folder: str, entries: list[os.DirEntry[str]]
    ) -> Iterable[os.DirEntry[str]]:
        """A subclass may walk only a part of a tree."""
        return entries

    def _walk(self, root: str, real_root: str) -> Iterator[tuple[str, Source]]:
        # Links wait until the end, so that a file is found under its own name if it has one.
        folders = [(root, real_root, "", inherited_rules(Path(real_root)))]
        linked_folders: list[_Folder] = []
        while folders or linked_folders:
            folder, real_folder, prefix, rules = folders.pop() if folders else linked_folders.pop()
            entries = self._list(folder) if self._is_new(real_folder) else []
            names = {entry.name for entry in entries}
            visited = self.entries_to_visit(folder, entries)
            if rule := rule_against_folder(names):
                self._skip_log.leave_out(rule, folder)
                continue
            if names & {".git", ".gitignore"}:
                rules = rules + rules_of(Path(folder), prefix)
            subfolders: list[_Folder] = []
            for entry in visited:
                try:
                    is_folder = entry.is_dir()
                    relative = prefix + entry.name + "/" * is_folder
                    if rule := self._selection.rule_against(relative, names, rules):
                        self._skip_log.leave_out(rule, entry.path)
                        continue
                    status = entry.stat()
                except OSError as error:
                    self._skip_log.skip(entry.path, f"{error.strerror} (a broken link?)")
                    continue
                real = place = os.path.join(real_folder, entry.name)
                if is_folder or entry.is_symlink():  # To Python, a junction is no link.
                    real = os.path.realpath(place)
                if is_folder and Path(real_root).is_relative_to(real):
                    self._skip_log.leave_out("link loops", entry.path)
                elif is_folder and real == place:
                    subfolders.append((entry.path, real, relative, rules))
                elif is_folder and any(map(Path(real).is_relative_to, self._roots)):
                    linked_folders.append((entry.path, real, relative, rules))
                elif is_folder:
                    self._skip_log.skip(entry.path, _LEADS_OUTSIDE)
                elif not stat.S_ISREG(status.st_mode):
                    self._skip_log.skip(entry.path, "not a regular file")
                elif rule := self._selection.rule_against_secrets(place, real):
                    self._skip_log.leave_out(rule, entry.path)
                elif self._is_new(real):
                    yield relative, self._describe(entry.path, relative, status)
            folders += reversed(subfolders)

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as scan:
                return sorted(scan, key=lambda entry: os.fsencode(entry.name))
        except OSError as error:
            self._skip_log.skip_file(folder, UnreadableError(error.strerror), 0)
            return []

    def _describe(
        self, path: str, relative: str, status: os.stat_result, is_named: bool = False
    ) -> Source:
        times = (status.st_mtime_ns, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None
        is_included = self._selection.include.match_itself(relative)
        as_text = self._selection.as_text.match(relative)
        return Source(path, status.st_size if times else 0, times, is_named, is_included, as_text)

    def _is_new(self, real: str) -> bool:
        is_new = real not in self.seen
        self.seen.add(real)
        return is_new
