"""Other systems' file operations, imitated."""

import errno
import fcntl
import os
import stat
import sys
import time

import pytest

from fastweight._errors import FastweightError
from fastweight._files import write_atomic


def failing_for_folders(number, fsync=os.fsync):
    def imitation(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))
        fsync(descriptor)

    return imitation


def test_a_mount_that_cannot_sync_folders_is_usable(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_for_folders(errno.EINVAL))
    write_atomic(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("number", "cure"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EROFS, "Fix the perm"),
        (errno.EIO, "Check the disk"),
    ],
)
def test_the_advice_fits_the_failure(tmp_path, monkeypatch, number, cure):
    monkeypatch.setattr(os, "fsync", failing_for_folders(number))
    with pytest.raises(FastweightError, match=cure):
        write_atomic(tmp_path / "file", b"new")


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_flushes_the_drive_where_it_can(tmp_path, monkeypatch, is_supported):
    calls = []

    def full_sync(descriptor, command):
        calls.append(command)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    write_atomic(tmp_path / "file", b"new")
    assert calls == ([51] if is_supported else [51, "fsync"]) * 2


@pytest.mark.parametrize(("refusals", "content"), [(3, b"new"), (99, b"old")])
def test_windows_waits_a_while_for_a_reader_to_leave(tmp_path, monkeypatch, refusals, content):
    path, pauses, replace = tmp_path / "file", [], os.replace
    path.write_bytes(b"old")

    def busy(source, target):
        if len(pauses) < refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(os, "replace", busy)
    monkeypatch.setattr(time, "sleep", pauses.append)
    if content == b"new":
        write_atomic(path, b"new")
    else:
        with pytest.raises(FastweightError, match="Access is denied"):
            write_atomic(path, b"new")
    assert path.read_bytes() == content
    assert list(tmp_path.iterdir()) == [path]
