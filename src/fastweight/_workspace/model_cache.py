"""Where the models of folders are kept, and what each of them was trained on.

Each folder has an entry, which holds its latest model and any training that is unfinished. Only
the holder of its lock writes to it. Others read a model at any time, since each appears whole.
"""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import filelock
import numpy as np
import platformdirs

from fastweight._errors import InputError
from fastweight._files import PRIVATE_FOLDER, explain_write_errors, staged_folder
from fastweight._text.read_options import ReadOptions
from fastweight._versioned_files import hash_json, read_versioned, write_versioned
from fastweight._workspace.text_file import Files, Hashes, joined, size_of

FORMAT, VERSION = "fastweight folder model", 1
MOST_BYTES = 500_000_000
FAR = 0.25
"""The drift past which another model is trained."""
_RECORD, _SAMPLED_LINES = "trained-on.json", 1024


def cache_folder() -> Path:
    return platformdirs.user_cache_path("fastweight", appauthor=False) / "folders"


@dataclasses.dataclass(frozen=True)
class Record:
    """Of one training."""

    is_quick: bool
    characters: int
    lines: list[int]
    """The lowest of the lines' hashes, which are a fair sample that another tree can repeat."""

    @classmethod
    def of(cls, files: Files, is_quick: bool) -> Self:
        return cls(is_quick, size_of(files), _sampled_lines(files).tolist())

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_versioned(folder / _RECORD, FORMAT, VERSION, "")
        return cls(*(stored[field.name] for field in dataclasses.fields(cls)))

    def write(self, folder: Path) -> None:
        write_versioned(folder / _RECORD, FORMAT, VERSION, dataclasses.asdict(self))

    def drift(self, files: Files) -> float:
        """The share of these files' lines that are new, or of its own that are gone if more."""
        samples = set(self.lines), set(_sampled_lines(files).tolist())
        limit = min((max(x) for x in samples if len(x) == _SAMPLED_LINES), default=math.inf)
        then, now = ({line for line in sample if line <= limit} for sample in samples)
        return 1 - len(then & now) / max(len(then), len(now), 1)


def _sampled_lines(files: Files) -> Hashes:
    return np.unique(joined(file.lines for file in files.values()))[:_SAMPLED_LINES]


class Entry:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.training = path / "training"
        self.corpus, self.run = self.training / "corpus.jsonl", self.training / "run"

    @classmethod
    def of(cls, root: str, options: ReadOptions, base: str | None = None) -> Self:
        """A model that was trained with --keep-secrets must not serve those who leave it out."""
        given = dataclasses.asdict(options) | {"base": base}
        chosen = {name: value for name, value in given.items() if value}
        return cls(cache_folder() / f"{Path(root).name[:32]}-{hash_json([root, chosen])[:16]}")

    def latest_model(self) -> Path | None:
        return max(self.path.glob("model-*"), default=None)

    def mark_as_used(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)

    @contextlib.contextmanager
    def claim(self) -> Iterator[bool]:
        """Gives whether the lock was free. The system frees it however this process ends."""
        lock = filelock.FileLock(self.path / "lock")
        with explain_write_errors(self.path):
            for folder in (self.path.parent, self.path):
                folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def set_up_training(self, files: Files, is_quick: bool) -> None:
        """One that was cut short goes on, unless it is out of date already."""
        with contextlib.suppress(InputError):
            if (begun := Record.read(self.training)).is_quick == is_quick and begun.drift(
                files
            ) < FAR:
                return
        shutil.rmtree(self.training, ignore_errors=True)
        self._make_room()
        # A copy, since the tree goes on changing, and a run resumes only on the same text.
        with staged_folder(self.training) as staged:
            with (staged / self.corpus.name).open("w") as corpus:
                corpus.writelines(json.dumps({"text": x.text}) + "\n" for x in files.values())
            Record.of(files, is_quick).write(staged)

    def keep_model(self, folder: Path) -> None:
        """The finished training's, in place of any earlier one."""
        earlier = list(self.path.glob("model-*"))
        with staged_folder(self.path / f"model-{time.time_ns():020}") as staged:
            shutil.copytree(folder, staged, dirs_exist_ok=True)
            Record.read(self.training).write(staged)
        for each in (*earlier, *self.path.glob(".model-*"), self.training):
            shutil.rmtree(each, ignore_errors=True)

    def _make_room(self) -> None:
        """Removes the entries that were used longest ago. Their servers keep what they loaded."""
        entries = []
        for path in self.path.parent.iterdir():
            with contextlib.suppress(OSError):  # Another server is changing it.
                size = sum(each.stat().st_size for each in path.rglob("*"))
                entries.append((path.stat().st_mtime, size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            if (total := total + size) > MOST_BYTES and path != self.path and path.is_dir():
                with Entry(path).claim() as is_free:
                    if is_free:
                        shutil.rmtree(path, ignore_errors=True)
