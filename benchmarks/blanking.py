"""What blanking secrets costs on ordinary code: changed lines, and the speed of `prepare`."""

import difflib
import importlib.util
import json
import statistics
import sysconfig
import tempfile
from pathlib import Path

from benchmarks.commands import fastweight
from fastweight._text.documents import ReadOptions, read_documents

PACKAGES = ("torch", "transformers", "numpy", "sympy", "matplotlib")
EXCLUDED = ("site-packages", "*.so", "*.so.*", "*.a", "*.pdf", "*.png", "*.npy", "*.ttf")


def texts_of(folder: Path, keep_secrets: bool) -> dict[str, str]:
    options = ReadOptions(exclude=EXCLUDED, keep_secrets=keep_secrets)
    return {each.name: "".join(each.pieces()) for each in read_documents([folder], options, [])}


def changed_lines(folder: Path) -> dict:
    """The lines of a file that is left out all count."""
    whole, blanked = texts_of(folder, True), texts_of(folder, False)
    changed = {}
    for name, text in whole.items():
        if text != (other := blanked.get(name, "")):
            matcher = difflib.SequenceMatcher(None, text.splitlines(), other.splitlines())
            kept = sum(block.size for block in matcher.get_matching_blocks())
            changed[name] = len(text.splitlines()) - kept
    return {
        "lines": sum(text.count("\n") for text in whole.values()),
        "changed": sum(changed.values()),
        "in_files_left_out": sum(count for name, count in changed.items() if name not in blanked),
    }


def prepare_share(folder: Path, pairs: int) -> float:
    """The whole command's speed, as a share of that with `--keep-secrets`."""

    def seconds(*flags: str) -> float:
        with tempfile.TemporaryDirectory() as run:
            excluded = (f"--exclude={each}" for each in EXCLUDED)
            return fastweight("prepare", folder, "--out", run, *excluded, *flags)["wall_seconds"]

    return statistics.median(seconds("--keep-secrets") / seconds() for _ in range(pairs))


def measure(pairs: int = 3) -> dict:
    folders = {"standard library": Path(sysconfig.get_path("stdlib"))}
    folders |= {name: Path(importlib.util.find_spec(name).origin).parent for name in PACKAGES}
    return {
        name: changed_lines(folder) | {"prepare_share": prepare_share(folder, pairs)}
        for name, folder in folders.items()
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
