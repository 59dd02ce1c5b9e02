"""The size and speed of the corpus index: building a large one, searching it, and changing one.

The large corpus is Python's library many times over. Each copy swaps its rarer tokens about, so it
has the common phrases of the others, and rare ones of its own. It needs 17 GB of disk for a while.
"""

import argparse
import functools
import re
import statistics
import tempfile
import threading
import time
import types
from pathlib import Path

import numpy as np

import fastweight
from benchmarks.commands import in_new_process, seconds_of
from benchmarks.corpora import Corpus, files_in, read_texts, standard_library
from fastweight._plan.threads import chosen_threads
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.spec import DEFAULT_SPEC
from fastweight._recall.spelling import spelling_of
from fastweight._recall.stored_index import ensure_index
from fastweight._tokens.token_cache import TokenCache
from fastweight._workspace.text_file import TextFile
from fastweight._workspace.tree_recall import TreeRecall

COMMON_TOKENS, BLOCK, FILE = 128, 1024, 50_000


class Copies:
    """Stands in for the stream of a token cache."""

    def __init__(self, cache: TokenCache, tokens: int) -> None:
        self.ids, self._tokens = cache.train.read(0, len(cache.train)), tokens
        counts = np.bincount(self.ids, minlength=cache.tokenizer.vocab_size)
        counts[cache.tokenizer.start_token] = len(self.ids)
        self._by_count = counts.argsort()[::-1]

    def __len__(self) -> int:
        return self._tokens

    @functools.cache  # noqa: B019 (it lives as long as its process)
    def swaps(self, copy: int) -> np.ndarray:
        table, rare = np.arange(len(self._by_count)), self._by_count[COMMON_TOKENS:]
        table[rare] = np.random.default_rng(copy).permutation(rare) if copy else rare
        return table

    def read(self, start: int, stop: int) -> np.ndarray:
        size, stop = len(self.ids), min(stop, self._tokens)
        copies = range(start // size, -(-stop // size))
        parts = [
            self.swaps(x)[self.ids[max(0, start - x * size) : stop - x * size]] for x in copies
        ]
        return np.concatenate([np.empty(0, np.int64), *parts])


def large_cache(run: Path, tokens: int) -> types.SimpleNamespace:
    cache, folder = TokenCache.open(run / "data"), run / str(tokens)
    folder.mkdir(exist_ok=True)
    keys = np.arange(cache.train.documents * (tokens // len(cache.train) + 1), dtype=np.uint64)
    own = {"train": Copies(cache, tokens), "folder": folder}
    own |= dict.fromkeys(["training_sources", "training_families"], lambda: keys)
    return types.SimpleNamespace(**vars(cache) | own)


def build(run: Path, tokens: int) -> str:
    peak, is_done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not is_done.wait(0.01):
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    index = ensure_index(large_cache(run, tokens), DEFAULT_SPEC, threads=chosen_threads())
    is_done.set()
    size = sum(file.stat().st_size for file in files_in(index.folder))
    return (
        f"{index.ngrams.size:,} of {tokens:,} tokens in {time.perf_counter() - began:.0f} s, at "
        f"{size / index.ngrams.size:.1f} bytes each, with {peak / 1e6:.0f} MB besides mapped pages"
    )


def lookup_costs(run: Path, sizes: list[int], held_out: Path) -> list[float]:
    """In microseconds for each token of unseen text. No block is looked up twice in one index."""
    tokenizer = TokenCache.open(run / "data").tokenizer
    indexes = [ensure_index(large_cache(run, size), DEFAULT_SPEC).ngrams for size in sizes]
    for array in (array for index in indexes for array in index[:3]):
        array.reshape(-1)[:: 4096 // array.itemsize].sum()  # As in a process that has run a while.
    ids = np.array([id for text in read_texts(held_out) for id in tokenizer.encode(text)], np.int32)
    memory, seconds = DocumentMemory(DEFAULT_SPEC, spelling_of(tokenizer.vocabulary)), []
    for start in range(0, len(ids) - BLOCK, BLOCK):
        read = functools.partial(memory.read, ids[start : start + BLOCK], BLOCK)
        seconds.append([seconds_of(functools.partial(read, index)) for index in indexes])
    return (np.median(seconds, 0) * 1e6 / BLOCK).tolist()


def replacing_seconds(run: Path, corpus: Corpus) -> list[float]:
    """The held-out modules are added first, and then halves of them, until there are 10 MB."""
    texts = read_texts(corpus.held_out)
    text = next(each for each in texts if len(each) >= FILE)[:FILE]
    texts += [*(each[: 2 * len(each) // 3] for each in texts), *read_texts(corpus.train)]
    files = {str(number): TextFile(each) for number, each in enumerate(texts)}
    model, seconds = fastweight.load(run), []
    recall = TreeRecall(model._starting_point(None, False), None)
    recall = recall.following(files | {"edited": TextFile(text)})
    for edit in range(21):
        began, text = time.perf_counter(), f"# {edit}\n{text}"
        recall = recall.following(files | {"edited": TextFile(text)})
        seconds.append(time.perf_counter() - began)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=250_000_000)
    sizes = [(tokens := parser.parse_args().tokens) // 10, tokens]
    with tempfile.TemporaryDirectory() as folder:
        corpus = standard_library(Path(folder))
        run = fastweight.train(corpus.train, Path(folder, "run"), steps=1, vocab_size=2048).run
        seconds = replacing_seconds(run, corpus)
        median, most = 1000 * statistics.median(seconds), 1000 * max(seconds)
        print(f"Replacing 50 kB in 10 MB: {median:.0f} ms, and at most {most:.0f}", flush=True)
        for size in sizes:
            print(in_new_process(build, run, size), flush=True)
        small, large = lookup_costs(run, sizes, corpus.held_out)
        print(f"A lookup: {small:.2f} and {large:.2f} µs, a ratio of {large / small:.2f}")


if __name__ == "__main__":
    main()
