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

import pyppmd

import fastweight
from benchmarks.bench import Bench
from benchmarks.corpora import Corpus, read_texts
from benchmarks.page import Table, by_column

# What -m5 uses for text. -m5 itself picks a model by content, which may differ between two inputs.
ZPAQ_MODEL = (
    "-mx6.0w2c0,1010,255i1c256ci1,1,1,1,1,1,2ac0,2,0,255i1c0,3,0,0,255i1c0,4,0,0,0,255i1mm16ts19t0"
)


def xz_size(data: bytes) -> int:
    # pb=0 suits text. The dictionary holds all of the training text.
    lzma2 = {"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "pb": 0}
    return len(lzma.compress(data, lzma.FORMAT_RAW, filters=[lzma2 | {"dict_size": 1 << 25}]))


def ppmd_size(data: bytes, order: int) -> int:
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


def losses_on(bench: Bench, corpus: Corpus) -> dict[str, str]:
    run, texts = bench.train(corpus).run, read_texts(corpus.held_out)
    primer = "".join(read_texts(corpus.train)).encode()
    if bench.is_quick:
        primer, texts = primer[:50_000], [texts[0][:5000]]
    text = "".join(texts).encode()

    def ours(recall: str) -> float:
        return fastweight.load(run, recall=recall).evaluate(text=texts).nats_per_byte

    losses = {
        "fastweight": ours("corpus"),
        "`eval --recall document`": ours("document"),
        "zpaq": primed(zpaq_size, primer, text),
        "PPMd": min(primed(partial(ppmd_size, order=order), primer, text) for order in (6, 16)),
        "xz": primed(xz_size, primer, text),
    }
    return {name: f"{loss:.3f}" for name, loss in losses.items()}


def measure(bench: Bench) -> Table:
    corpora = (bench.plays, bench.novel, bench.library)
    return by_column("Loss", {corpus.name: losses_on(bench, corpus) for corpus in corpora})
