"""Text for the benchmarks, from the running Python's own standard library."""

import argparse
import contextlib
import hashlib
import json
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

NOT_LIBRARY_CODE = {"test", "tests", "idlelib", "site-packages", "dist-packages"}
GENERATED = ("encodings", "pydoc_data", "_sysconfig", "config-", "__phello__")
HELD_OUT_ONE_IN = 10


def stdlib_split(folder: Path) -> tuple[Path, Path]:
    """Copy the library into a folder to train on and one to hold out, keeping packages whole."""
    library = Path(sysconfig.get_path("stdlib"))
    train, held_out = folder / "train", folder / "held-out"
    for path in sorted(library.rglob("*.py")):
        parts = path.relative_to(library).parts
        module = parts[0].removesuffix(".py")
        if NOT_LIBRARY_CODE.intersection(parts) or module.startswith(GENERATED):
            continue
        number = int.from_bytes(hashlib.sha256(module.encode()).digest()[:4])
        target = (train if number % HELD_OUT_ONE_IN else held_out).joinpath(*parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    return train, held_out


def read_texts(path: Path) -> list[str]:
    """Those of a folder's Python files, or that of one file."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    texts = (file.read_text(encoding="utf-8") for file in files)
    return [text for text in texts if text]


def sample_texts(folder: Path, total: int, longest: int = 65_000) -> list[str]:
    """Whole files of about `total` characters, chosen by a hash and kept in their order."""
    texts = [text for text in read_texts(folder) if len(text) <= longest]
    chosen, size = set(), 0
    for text in sorted(texts, key=lambda text: hashlib.sha256(text.encode()).digest()):
        if size < total:
            chosen.add(text)
            size += len(text)
    return [text for text in texts if text in chosen]


def require_split(parser: argparse.ArgumentParser, folder: Path) -> None:
    if not all((folder / name).is_file() for name in ("train.txt", "val.txt")):
        parser.error(f"{folder} lacks train.txt or val.txt; see docs/performance.md")


def print_figures(measure) -> None:
    """Run `measure` on the run that the command line names, which was trained on this split."""
    parser = argparse.ArgumentParser(description=sys.modules[measure.__module__].__doc__)
    parser.add_argument("run", type=Path, help="trained on the first folder of stdlib_split")
    print(json.dumps(measure(parser.parse_args().run), indent=2))


@contextlib.contextmanager
def temporary_split() -> Iterator[tuple[Path, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        yield stdlib_split(Path(folder))
