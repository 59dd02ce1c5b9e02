"""Reads the files in a zip or tar archive as those of a folder, without unpacking it."""

import contextlib
import functools
import itertools
import posixpath
import stat
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastweight._errors import InputError
from fastweight._text.compression import (
    CHUNK_BYTES,
    ChunkFile,
    allowed_bytes,
    check_expansion,
    chunks_of,
)
from fastweight._text.gitignore import Rules, own_rules
from fastweight._text.selection import Selection, apply_splits, rule_against_folder
from fastweight._text.skip_log import UnreadableError
from fastweight._text.source import IN_MEMORY_BYTES, Source, SourceFile

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tzst")
MAX_PATH_CHARS = 1024
MAX_RULE_BYTES = 16 << 20
_RULE_FILES = ("/.git/info/exclude", "/.gitignore")
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


class _Entry(NamedTuple):
    name: str
    size: int
    is_regular: bool
    rules: bytes
    """The content, if it is a file of ignore rules."""


def _entries(listed: Iterable[tuple[str, int, bool, Iterator[bytes]]]) -> Iterator[_Entry]:
    """Each comes with its content, which is read only if it is a file of ignore rules."""
    room = MAX_RULE_BYTES
    for name, size, is_regular, content in listed:
        has_rules = is_regular and f"/{name}".endswith(_RULE_FILES)
        if has_rules and (room := room - size) < 0:
            raise UnreadableError(
                f"an archive with over {MAX_RULE_BYTES >> 20} MiB of ignore rules"
            )
        yield _Entry(name, size, is_regular, b"".join(content) if has_rules else b"")


def members(archive: SourceFile) -> Iterator[Source]:
    return _zip_members(archive) if archive.suffix == ".zip" else _tar_members(archive)


def check_zip_member(info: zipfile.ZipInfo) -> None:
    if info.flag_bits & 1:
        raise UnreadableError("protected by a password; unpack it yourself")
    # With the other methods, `zipfile` puts no bound on what one read unpacks.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnreadableError("compressed by a method other than deflate; unpack it yourself")


def _zip_members(archive: SourceFile) -> Iterator[Source]:
    def copy_of(info: zipfile.ZipInfo) -> Iterator[bytes]:
        check_zip_member(info)
        try:
            with packed.open(info) as member:
                yield from chunks_of(member)
        except ZIP_ERRORS as error:
            raise UnreadableError(f"damaged zip data ({error})") from error

    # A large document is read when it is used, which can be after this generator has ended.
    closer = contextlib.ExitStack()
    weakref.finalize(copy_of, closer.close)
    stream = closer.enter_context(archive.seekable())
    try:
        packed = zipfile.ZipFile(stream)
    except ZIP_ERRORS as error:
        raise UnreadableError(f"damaged zip archive ({error})") from error
    # Old versions of PowerShell part folders with backslashes.
    infos = [info for info in packed.infolist() if not info.filename.endswith(("/", "\\"))]
    entries = _entries(
        (
            info.filename.replace("\\", "/"),
            info.file_size,
            not stat.S_ISLNK(info.external_attr >> 16),
            copy_of(info),
        )
        for info in infos
    )
    for number, source in _choose(archive, list(entries)).items():
        yield source._replace(stored_chunks=functools.partial(copy_of, infos[number]))


def _tar_members(archive: SourceFile) -> Iterator[Source]:
    """A tar has no index, so one pass lists it and a second reads it."""
    entries, damage = [], None
    listed = ((x.name, x.size, x.isreg(), _tar_chunks(tar, x)) for x, tar in _scan_tar(archive))
    try:
        for entry in _entries(listed):
            entries.append(entry)
    except UnreadableError as error:
        damage = error
    chosen = _choose(archive, entries)
    for number, (info, tar) in enumerate(itertools.islice(_scan_tar(archive), len(entries))):
        if source := chosen.get(number):
            yield source._replace(stored_chunks=_Copy(_tar_chunks(tar, info)).chunks)
    if damage:
        raise damage


def _tar_chunks(tar: tarfile.TarFile, info: tarfile.TarInfo) -> Iterator[bytes]:
    member = tar.extractfile(info)
    assert member is not None
    try:
        yield from iter(lambda: member.read(CHUNK_BYTES), b"")
    except tarfile.TarError as error:
        raise UnreadableError(f"damaged tar archive ({error})") from error


def _scan_tar(archive: SourceFile) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
    try:
        with tarfile.open(fileobj=ChunkFile(archive.chunks()), mode="r|") as tar:
            for info in tar:
                check_expansion(info.size, archive.source.size, archive.source.path)
                if not info.isdir():
                    yield info, tar
            # `tarfile` takes a cut or a damaged header for the end. The real end is all zeros.
            rest = iter(lambda: tar.fileobj.read(CHUNK_BYTES), b"")
            if not (first := next(rest, b"")) or any(
                chunk.strip(b"\0") for chunk in itertools.chain([first], rest)
            ):
                raise tarfile.ReadError("it does not end as a tar archive does")
    except InputError:
        raise
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise UnreadableError(f"damaged tar archive ({error})") from error


class _Copy:
    """A tar is read forwards only, and a member may be read twice."""

    def __init__(self, member: Iterator[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for chunk in member:
            self._file.write(chunk)

    def chunks(self) -> Iterator[bytes]:
        for offset in itertools.count(0, CHUNK_BYTES):
            self._file.seek(offset)
            if not (chunk := self._file.read(CHUNK_BYTES)):
                return
            yield chunk


def _choose(archive: SourceFile, entries: list[_Entry]) -> dict[int, Source]:
    """The entries to read, by their number. Of two with one name the later counts, as in tar."""
    outer, skip_log, selection = archive.source, archive.skip_log, Selection(archive.options)
    paths = ["/".join(x for x in entry.name.split("/") if x not in ("", ".")) for entry in entries]
    if any(len(path) > MAX_PATH_CHARS for path in paths):
        raise UnreadableError(f"an archive with a path of over {MAX_PATH_CHARS:,} characters")
    numbers = {path: number for number, path in enumerate(paths)}
    names: dict[str, set[str]] = defaultdict(set)
    for path in numbers:
        for folder, name in _steps(path):
            names[folder].add(name.removesuffix("/"))

    packed = [path for path in paths if not path.startswith("__MACOSX/")]
    around_all = posixpath.commonpath(packed or [""]) + "/"

    @functools.cache
    def rules_in(folder: str) -> list[Rules]:
        found = (numbers.get(folder + name[1:]) for name in _RULE_FILES)
        files = [entries[number].rules for number in found if number is not None]
        # To pack one folder and name the archive is to name that folder.
        return own_rules(files, folder, is_named=around_all.startswith(folder)) if files else []

    def rule_against(path: str) -> str | None:
        rules: list[Rules] = []
        for folder, name in _steps(path):
            rules += rules_in(folder)
            siblings = names[folder]
            rule = rule_against_folder(siblings)
            if rule := rule or selection.rule_against(folder + name, siblings, rules):
                return rule
        return selection.rule_against_secrets(path)

    files = {}
    for number, (path, entry) in enumerate(zip(paths, entries, strict=True)):
        shown = f"{outer.path}/{path}"
        if numbers[path] != number:
            skip_log.leave_out("replaced later in their archive", shown)
        elif rule := rule_against(path) if entry.is_regular else "links in archives":
            skip_log.leave_out(rule, shown)
        else:
            files[path] = Source(
                shown,
                entry.size,
                outer.times,
                is_included=selection.include.match_itself(path),
                as_text=selection.as_text.match(path),
            )
    files = apply_splits(files, archive.options, skip_log)
    total = sum(source.size for source in files.values())
    check_expansion(total, outer.size, outer.path)
    # Members that are compressed themselves share what the archive may expand to.
    expansion = allowed_bytes(outer.size) / max(total, 1)
    return {numbers[path]: x._replace(max_expansion=expansion) for path, x in files.items()}


def _steps(path: str) -> Iterator[tuple[str, str]]:
    """("", "a/") and ("a/", "b") for "a/b"."""
    *folders, name = path.split("/")
    parts = [f"{folder}/" for folder in folders] + [name]
    return zip(itertools.accumulate(parts, initial=""), parts, strict=False)
