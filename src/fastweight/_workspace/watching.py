"""Says which paths of a tree have changed."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

import watchfiles

from fastweight._workspace.tree import Tree

_QUIET_MS, _LONGEST_BATCH_MS, _TICK_MS = 125, 500, 500
_SECONDS_BETWEEN_LOOKS = 1.0
# Linux spends a watch on each folder, so it gets only those that are read. Other systems watch a
# whole tree as cheaply as one folder.
_WATCHES_EACH_FOLDER = sys.platform == "linux"


def changes(tree: Tree, stop: threading.Event, warn: Callable[[str], None]) -> Iterator[set[str]]:
    """Twice a second there is a set, if only an empty one. Update the tree before the next."""
    while not stop.is_set():
        try:
            yield from _while_the_folders_stay(tree, stop)
        except (OSError, RuntimeError, UnicodeError) as error:
            if not isinstance(error, FileNotFoundError):
                warn(
                    f"Cannot watch {tree.root}, so it is searched for changes every second: "
                    f"{str(error).partition(' about [')[0]}"
                )
            stop.wait(_SECONDS_BETWEEN_LOOKS)
            yield {tree.root}


def _while_the_folders_stay(tree: Tree, stop: threading.Event) -> Iterator[set[str]]:
    folders = tree.folders if _WATCHES_EACH_FOLDER else {tree.root}
    batches = watchfiles.watch(
        *(each for each in folders if each == tree.root or os.access(each, os.R_OK)),
        recursive=not _WATCHES_EACH_FOLDER,
        watch_filter=None,
        step=_QUIET_MS,
        debounce=_LONGEST_BATCH_MS,
        rust_timeout=_TICK_MS,
        yield_on_timeout=True,
        stop_event=stop,
    )
    unwatched = {tree.root}  # Anything may have happened before the watching began.
    with contextlib.closing(batches):
        for batch in batches:
            paths = {path for _, path in batch}
            yield paths | unwatched
            unwatched = set()
            # A folder that was removed and made again has lost its watch.
            if paths & folders or (
                _WATCHES_EACH_FOLDER and tree.folders is not folders and tree.folders != folders
            ):
                return
