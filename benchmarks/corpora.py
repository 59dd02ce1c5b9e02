"""Text to train on, and text to hold out from that."""

import hashlib
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

NOT_LIBRARY_CODE = {"test", "tests", "idlelib", "site-packages", "dist-packages"}
GENERATED = ("encodings", "pydoc_data", "_sysconfig", "config-", "__phello__")


class Corpus(NamedTuple):
    name: str
    train: Path
    held_out: Path


def prose(name: str, folder: Path) -> Corpus:
    return Corpus(name, folder / "train.txt", folder / "val.txt")


def standard_library(work: Path, is_thinned: bool = False) -> Corpus:
    """A tenth of the running Python's modules are held out, and packages stay whole."""
    library = Path(sysconfig.get_path("stdlib"))
    corpus = Corpus("Standard library", work / "train", work / "held-out")
    for path in library.rglob("*.py"):
        name = path.relative_to(library)
        module = name.parts[0].removesuffix(".py")
        if NOT_LIBRARY_CODE.intersection(name.parts) or module.startswith(GENERATED):
            continue
        tenth = int.from_bytes(_hash(module)[:4]) % 10
        if tenth <= 1 or not is_thinned:
            _copy(path, (corpus.train if tenth else corpus.held_out) / name)
    return corpus


def code_base(folder: Path, suffixes: Sequence[str], work: Path) -> Corpus:
    """One file in eight is held out."""
    corpus = Corpus(folder.name, work / "train", work / "held-out")
    for path in folder.rglob("*"):
        if path.suffix in suffixes and path.is_file():
            name = path.relative_to(folder)
            _copy(path, (corpus.train if _hash(name.as_posix())[0] % 8 else corpus.held_out) / name)
    return corpus


def files_in(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def read_texts(path: Path) -> list[str]:
    return [text for file in files_in(path) if (text := file.read_text(encoding="utf-8"))]


def sample_texts(path: Path, total: int, longest: int) -> list[str]:
    """The beginnings of files, chosen by a hash, that make `total` characters if there are any."""
    sample = []
    for text in sorted(read_texts(path), key=_hash):
        if total > 0:
            sample.append(text[: min(longest, total)])
            total -= len(sample[-1])
    return sample


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
