"""Held-out text under fastweight, and under compressors that were primed with the training text.

A compressor's figure is how much the held-out text lengthens its output. It carries over from one
held-out document to the next, where fastweight starts each afresh.
"""

import lzma
import math
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.commands import fastweight
from benchmarks.corpora import read_texts

# What -m5 uses for text. -m5 itself picks a model by content, which may differ between two inputs.
ZPAQ_MODEL = (
    "-mx6.0w2c0,1010,255i1c256ci1,1,1,1,1,1,2ac0,2,0,255i1c0,3,0,0,255i1c0,4,0,0,0,255i1mm16ts19t0"
)


def xz_size(data: bytes) -> int:
    # pb=0 suits text. The dictionary holds all of the training text.
    lzma2 = {"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "pb": 0}
    return len(lzma.compress(data, lzma.FORMAT_RAW, filters=[lzma2 | {"dict_size": 1 << 25}]))


def ppmd_size(data: bytes, order: int) -> int:
    import pyppmd

    return len(pyppmd.compress(data, max_order=order, mem_size=1 << 30))


def zpaq_size(data: bytes) -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_bytes(data)
        command = ["zpaq", "a", "out.zpaq", "text", "-t1", "-fragment", "16", ZPAQ_MODEL]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return Path(folder, "out.zpaq").stat().st_size


def primed(size: Callable[[bytes], int], primer: bytes, text: bytes) -> float:
    """The nats per byte by which `text` lengthens the compressed `primer`."""
    with ThreadPoolExecutor() as pool:
        before, after = pool.map(size, (primer, primer + text))
    return (after - before) * 8 * math.log(2) / len(text)


def measure_one(run: Path, train: Path, test: Path) -> dict:
    primer, text = ("".join(read_texts(path)).encode() for path in (train, test))
    return {
        "bytes": len(text),
        "fastweight": fastweight("eval", run, test)["nats_per_byte"],
        "document only": fastweight("eval", run, test, "--recall", "document")["nats_per_byte"],
        "zpaq": primed(zpaq_size, primer, text),
        "PPMd": min(primed(partial(ppmd_size, order=order), primer, text) for order in (6, 16)),
        "xz": primed(xz_size, primer, text),
    }


def measure(runs: dict[str, tuple[Path, Path, Path]]) -> dict:
    return {name: measure_one(*paths) for name, paths in runs.items()}
