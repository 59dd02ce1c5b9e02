"""The text in a folder, read by the rules of training, and read again only where it has changed."""

import dataclasses
import os
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from fastweight._errors import InputError
from fastweight._text.documents import read_source
from fastweight._text.read_options import ReadOptions
from fastweight._text.selection import RULE_FILES
from fastweight._text.skip_log import SkipLog, Skipped, tell
from fastweight._text.source import Source
from fastweight._text.walk import Walker
from fastweight._text.wording import counted, in_units
from fastweight._workspace.text_file import Files, TextFile, size_of

MOST_BYTES, LARGEST_FILE, MOST_ENTRIES = 32_000_000, 1_000_000, 200_000
# They hold earlier versions of the files beside them.
_BACKUPS = ("*~", "#*#", ".#*", ".*.sw[a-p]", "*.bak", "*.orig", "*.rej")
_MOST_PLACES = 256
"""Past so many changes, all is looked at. That also finds any that the system failed to report."""
_NANOSECONDS_IN_AN_HOUR = 3600 * 10**9


def checked_root(folder: str | Path) -> str:
    root = Path(os.path.realpath(folder))
    if not root.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder of a project.")
    if root == root.parent or Path.home().resolve().is_relative_to(root):
        raise InputError(
            f"{folder} is a home directory, or holds one, so it is not read. Open the folder of "
            "one project."
        )
    return str(root)


class _Places:
    """Some paths, with all that is below them."""

    def __init__(self, paths: Collection[str]) -> None:
        self._beginnings = tuple(path + os.sep for path in paths)
        self.parents = {str(parent) for path in paths for parent in Path(path).parents}

    def __contains__(self, path: str) -> bool:
        return (path + os.sep).startswith(self._beginnings)


class _PartialWalker(Walker):
    def __init__(self, options: ReadOptions, skip_log: SkipLog, root: str, places: _Places) -> None:
        super().__init__(options, skip_log, [root])
        self._root, self._places, self._entries = root, places, 0
        self.folders: set[str] = set()

    def entries_to_visit(
        self, folder: str, entries: list[os.DirEntry[str]]
    ) -> Iterable[os.DirEntry[str]]:
        self.folders.add(folder)
        self._entries += len(entries)
        if self._entries > MOST_ENTRIES:
            raise InputError(
                f"{self._root} has over {MOST_ENTRIES:,} files. Open a part of it, or ignore some."
            )
        # A link leads to a file that is read under its own name, or to another project's.
        return (
            entry
            for entry in entries
            if (entry.path in self._places or entry.path in self._places.parents)
            and not entry.is_symlink()
        )


class Tree:
    """Use it from one thread. Others may read `saved` and `files`, which are only ever replaced."""

    def __init__(
        self, root: str, options: ReadOptions, avoid: Path, warn: Callable[[str], None]
    ) -> None:
        """`warn` may be told the same thing again."""
        self.root, self._avoid, self._warn = root, os.path.realpath(avoid), warn
        # JSON and HTML too are read as they are typed.
        exclude = (*_BACKUPS, *options.exclude)
        self._options = dataclasses.replace(options, as_text=("*",), exclude=exclude)
        self._skipped: list[Skipped] = []
        self._skip_log = SkipLog(self._skipped, strict=False)
        self._git_rules = os.path.join(root, ".git", "info")
        self._sources: dict[str, Source] = {}
        self._read: dict[Source, TextFile | None] = {}
        self._unsaved: dict[str, TextFile | None] = {}
        self.folders: set[str] = set()
        """Those in which a change matters."""
        self.saved: Files = {}
        self.files: Files = {}
        """With the unsaved buffers in place of their files."""

    def look_again(self, changed: Collection[str]) -> None:
        """At these files and folders, which may be new or gone."""
        places = _Places(
            {*map(self._reach, changed)} if len(changed) < _MOST_PLACES else [self.root]
        )
        walker = _PartialWalker(self._options, self._skip_log, self.root, places)
        walker.seen.add(self._avoid)
        found = walker.expand(self.root) if os.path.isdir(self.root) else []
        self._sources = {path: x for path, x in self._sources.items() if path not in places}
        self._sources |= {source.path: source for source in found}
        self.folders = {each for each in self.folders if each not in places} | walker.folders
        self.folders |= {self.root, *filter(os.path.isdir, [self._git_rules])}
        # Two writes within one tick of the file system's clock leave the same times.
        self._read = {x: file for x, file in self._read.items() if x.path not in changed}
        self.saved = self._sample()
        self._skipped.clear()
        self._lay_buffers_over()

    def edit(self, path: str, text: str | None) -> None:
        """A buffer stands in for its file while the two differ. With None it no longer does."""
        self._unsaved.pop(path, None)
        if text is not None and (source := self._sources.get(path)):
            data = text.encode("utf-8-sig", "replace")  # The mark overrules --encoding.
            source = source._replace(size=len(data), stored_chunks=lambda: iter([data]))
            self._unsaved[path] = self._text_of(source)
        self._lay_buffers_over()

    def summarise(self) -> None:
        read = f"Read {counted(len(self.saved), 'file')} in {self.root}"
        tell([f"{read}: {in_units(size_of(self.saved))}.", *self._skip_log.left_out_summary()])

    def _reach(self, path: str) -> str:
        """All that a change to this path can affect."""
        folder, name = os.path.split(path)
        if self._git_rules in (path, folder):
            return self.root
        return folder if name in RULE_FILES else path

    def _sample(self) -> Files:
        """All of the files if they fit, and otherwise those that were changed last."""
        earlier, self._read, room = self._read, {}, MOST_BYTES
        for source in sorted(self._sources.values(), key=_latest_first):
            if room < source.size <= LARGEST_FILE:
                self._warn(
                    f"{self.root} has over {in_units(MOST_BYTES)} of text, so suggestions come "
                    "from a sample: the files that were changed last."
                )
                continue
            file = earlier[source] if source in earlier else self._text_of(source)
            self._read[source] = file
            room -= len(file.text) if file else 0
        return {source.path: file for source, file in self._read.items() if file}

    def _text_of(self, source: Source) -> TextFile | None:
        text, size = "", source.size
        try:
            documents = read_source(source, self._options, self._skip_log)
            pieces = (piece for document in documents for piece in document.pieces())
            while size <= LARGEST_FILE and (piece := next(pieces, None)):
                size = len(text := text + piece)  # A compressed file grows.
        except InputError as error:
            self._skip_log.skip(source.path, str(error))
            return None
        if size > LARGEST_FILE:
            self._skip_log.leave_out(f"larger than {in_units(LARGEST_FILE)}", source.path)
            return None
        return TextFile(text) if text else None

    def _lay_buffers_over(self) -> None:
        """One that has been saved is forgotten, so that a later checkout overrules it."""
        self._unsaved = {
            path: file
            for path, file in self._unsaved.items()
            if path in self._sources and _text(file) != _text(self.saved.get(path))
        }
        self.files = {path: x for path, x in {**self.saved, **self._unsaved}.items() if x}


def _text(file: TextFile | None) -> str:
    return file.text if file else ""


def _latest_first(source: Source) -> tuple[int, int]:
    """The files of one checkout count as equally old, and are taken from all over it."""
    modified, _ = source.times or (0, 0)
    return -(modified // _NANOSECONDS_IN_AN_HOUR), zlib.crc32(os.fsencode(source.path))
