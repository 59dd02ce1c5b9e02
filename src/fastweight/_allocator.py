"""Telling glibc when to keep freed memory and when to give it back. Elsewhere these do nothing."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_is_guest = _are_thresholds_set = False


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _set_thresholds(mmap_bytes: int, trim_bytes: int) -> None:
    global _are_thresholds_set
    _are_thresholds_set = True
    if glibc := _glibc():
        trim_threshold, mmap_threshold = -1, -3
        glibc.mallopt(mmap_threshold, mmap_bytes)
        glibc.mallopt(trim_threshold, trim_bytes)


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """In another program's process, the thresholds are set only to stay within the memory.

    They cannot be read, and once they are set glibc never again adapts them to the program.
    """
    global _is_guest, _are_thresholds_set
    _is_guest, _are_thresholds_set = True, False
    try:
        yield
    finally:
        _is_guest = False
        if _are_thresholds_set:
            _set_thresholds(32 << 20, 64 << 20)  # Where its own adapting ends.
        release_freed_memory()


def keep_freed_memory() -> None:
    """It gives large blocks back at once, so each training step would fault its pages in again."""
    if _are_thresholds_set or not _is_guest:
        _set_thresholds(32 << 20, 1 << 30)


def keep_small_freed_blocks() -> None:
    """FSDP's buffers come and go between lasting tensors, and their holes would double the heap."""
    _set_thresholds(1 << 20, 32 << 20)


def keep_no_freed_memory() -> None:
    """Left alone it raises both thresholds, and each tokenizing thread then hoards tens of MiB."""
    _set_thresholds(128 << 10, 128 << 10)


def release_freed_memory() -> None:
    """It keeps small blocks, such as a tokenizer's, and they would count against a budget."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
