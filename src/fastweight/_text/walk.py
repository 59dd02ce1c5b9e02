"""Finds the files that a list of paths stands for, in an order that no locale changes."""

import enum
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from fastweight._errors import InputError
from fastweight._files import RUN_FILE
from fastweight._text import compression
from fastweight._text.gitignore import Rules, inherited_rules, is_ignored, rules_of
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import SkipLog, UnreadableError, printable

STDIN = "-"
DATA_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"})

_TOOL_NAMES = frozenset({
    ".git", ".gitignore", ".hg", ".svn", ".bzr", ".jj", "_darcs",
    "__pycache__", "node_modules", "__MACOSX", ".DS_Store",
})  # fmt: skip
_FOLDER_MARKERS = (
    ({RUN_FILE}, "run folders"),
    ({"config.json", "model.safetensors"}, "model folders"),
    ({"pyvenv.cfg"}, "virtual environments"),
    ({"conda-meta"}, "virtual environments"),
)
_CODE_SUFFIXES = frozenset({
    ".c", ".cc", ".cpp", ".cs", ".dart", ".ex", ".go", ".h", ".hpp", ".hs", ".java", ".jl", ".js",
    ".jsx", ".kt", ".lua", ".mjs", ".ml", ".php", ".pl", ".py", ".r", ".rb", ".rs", ".scala", ".sh",
    ".swift", ".ts", ".tsx", ".vue", ".zig",
})  # fmt: skip


class Setting(enum.StrEnum):
    """Where a file was found, which decides whether a data file is records or just text."""

    NAMED = "named"
    EXPORT = "a folder of mostly data files"
    NOTES = "a folder of mostly other files"
    SOURCE_TREE = "a source tree"


class Source(NamedTuple):
    path: str
    setting: Setting
    size: int = 0
    times: tuple[int, int] | None = None
    """When content and inode last changed, in nanoseconds. None for a pipe: it reads only once."""


_Folder = tuple[str, str, str, list[Rules]]
"""Its path as given, its real path, its path below the root, and the rules in force there."""


def format_suffix(path: str) -> str:
    """The suffix in lower case, under any for compression: ".csv" for "A.CSV.gz"."""
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def find_sources(
    paths: Sequence[str | Path], options: ReadOptions, skip_log: SkipLog, avoid: Path | None = None
) -> list[Source]:
    """List each file once, however many paths or links lead to it. `avoid` is not entered."""
    walker = _Walker(options, skip_log)
    if avoid is not None:
        walker.seen.add(os.path.realpath(avoid))
    return [source for path in paths for source in walker.expand(os.fspath(path))]


class _Walker:
    def __init__(self, options: ReadOptions, skip_log: SkipLog) -> None:
        self.seen: set[str] = set()
        self._skip_log = skip_log
        self._include = _compile_globs(options.include)
        self._exclude = _compile_globs(options.exclude)

    def expand(self, path: str) -> list[Source]:
        if path == STDIN:
            return [Source(path, Setting.NAMED)] if self._is_new(path) else []
        try:
            status = os.stat(path)
        except OSError as error:
            raise InputError(
                f"Cannot read {printable(path)}: {error.strerror}. Check the path."
            ) from error
        real = os.path.realpath(path)
        if stat.S_ISDIR(status.st_mode):
            files = list(self._walk(path, real))
            setting = _classify([file for file, _ in files])
            return [_describe(file, setting, status) for file, status in files]
        if self._exclude and self._exclude.match_file(path):
            self._skip_log.left_out["by --exclude"] += 1
            return []
        return [_describe(path, Setting.NAMED, status)] if self._is_new(real) else []

    def _walk(self, root: str, real_root: str) -> Iterator[tuple[str, os.stat_result]]:
        # Links wait until the end, so that a file is found under its own name if it has one.
        folders = [(root, real_root, "", inherited_rules(Path(real_root)))]
        linked_folders: list[_Folder] = []
        while folders or linked_folders:
            folder, real_folder, prefix, rules = folders.pop() if folders else linked_folders.pop()
            entries = self._list(folder) if self._is_new(real_folder) else []
            if any(entry.name == ".gitignore" for entry in entries):
                rules = rules + rules_of(Path(folder), prefix)
            subfolders: list[_Folder] = []
            for entry in entries:
                try:
                    is_folder = entry.is_dir()
                    relative = prefix + entry.name + "/" * is_folder
                    if rule := self._rule_against(entry.name, relative, rules):
                        self._skip_log.left_out[rule] += 1
                        continue
                    status = entry.stat()
                except OSError as error:
                    self._skip_log.skip(entry.path, f"{error.strerror} (a broken link?)")
                    continue
                real = os.path.join(real_folder, entry.name)
                if entry.is_symlink():
                    real = os.path.realpath(real)
                if is_folder and Path(real_root).is_relative_to(real):
                    self._skip_log.left_out["link loops"] += 1
                elif is_folder:
                    queue = linked_folders if entry.is_symlink() else subfolders
                    queue.append((entry.path, real, relative, rules))
                elif not stat.S_ISREG(status.st_mode):
                    self._skip_log.skip(entry.path, "not a regular file")
                elif self._is_new(real):
                    yield entry.path, status
            folders += reversed(subfolders)

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: os.fsencode(entry.name))
        except OSError as error:
            self._skip_log.skip_file(folder, UnreadableError(error.strerror), 0)
            return []
        names = {entry.name for entry in entries}
        for markers, kind in _FOLDER_MARKERS:
            if markers <= names:
                self._skip_log.left_out[kind] += 1
                return []
        return entries

    def _rule_against(self, name: str, relative: str, rules: list[Rules]) -> str | None:
        if name in _TOOL_NAMES:
            return "belonging to version control or other tools"
        if is_ignored(relative, rules):
            return "by .gitignore"
        if self._exclude and self._exclude.match_file(relative):
            return "by --exclude"
        if self._include and not relative.endswith("/") and not self._include.match_file(relative):
            return "by --include"
        return None

    def _is_new(self, real: str) -> bool:
        is_new = real not in self.seen
        self.seen.add(real)
        return is_new


def _describe(path: str, setting: Setting, status: os.stat_result) -> Source:
    if not stat.S_ISREG(status.st_mode):
        return Source(path, setting)
    return Source(path, setting, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))


def _classify(files: list[str]) -> Setting:
    suffixes = [format_suffix(file) for file in files]
    data = sum(suffix in DATA_SUFFIXES for suffix in suffixes)
    # JSON is how projects keep their settings, so it does not speak against a source tree.
    if sum(suffix in _CODE_SUFFIXES for suffix in suffixes) >= max(
        1, data - suffixes.count(".json")
    ):
        return Setting.SOURCE_TREE
    return Setting.EXPORT if 2 * data >= len(files) else Setting.NOTES


def _compile_globs(globs: Sequence[str]) -> GitIgnoreSpec | None:
    try:
        return (
            GitIgnoreSpec.from_lines(glob.removeprefix("./") for glob in globs) if globs else None
        )
    except ValueError as error:
        raise InputError(f"Bad --include or --exclude ({error}). Write it like '*.py'.") from error
