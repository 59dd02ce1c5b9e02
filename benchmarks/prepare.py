"""Time and memory of preparing large corpora, and of starting to train on their caches."""

import argparse
import itertools
import json
import shutil
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from benchmarks.commands import FASTWEIGHT, fastweight, with_peak_memory
from fastweight._tokens.token_cache import TokenCache

BARE_BYTES = 20_000_000


def standard_library() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(root.rglob("*.py")) if "site-packages" not in path.parts]
    return [text for path in paths if (text := path.read_text("utf-8", "ignore"))]


def write_folder(folder: Path, texts: Sequence[str], size: int) -> Path:
    """Repeat the texts, each copy with its own first line so that none is a duplicate."""
    folder.mkdir()
    for number, text in enumerate(itertools.cycle(texts)):
        if size <= 0:
            break
        size -= (folder / f"{number:06}.py").write_bytes(f"# {number}\n{text[:size]}".encode())
    return folder


def write_line(path: Path, texts: Sequence[str], size: int) -> Path:
    with path.open("wb") as file:
        for text in itertools.cycle(texts):
            if size <= 0:
                break
            size -= file.write("".join(text.split())[:size].encode())
    return path


def write_small_files(folder: Path, texts: Sequence[str], count: int) -> Path:
    folder.mkdir()
    pieces = (text[at : at + 200] for text in texts for at in range(0, len(text), 200))
    for number, piece in zip(range(count), itertools.cycle(pieces)):
        (folder / f"{number:06}.txt").write_bytes(piece.encode())
    return folder


def bare_bytes_per_second(cache: TokenCache) -> float:
    """The library's fastest batch call, on the same text already in memory as 10 kB strings."""
    ids = cache.train.read(0, BARE_BYTES * len(cache.train) // cache.train.bytes)
    text = "".join(cache.tokenizer.decode(ids[at : at + 10**5]) for at in range(0, len(ids), 10**5))
    pieces = [text[at : at + 10_000] for at in range(0, len(text), 10_000)]
    library = tokenizers.Tokenizer.from_str(cache.tokenizer.to_json())
    start = time.perf_counter()
    for at in range(0, len(pieces), 200):
        library.encode_batch_fast(pieces[at : at + 200], add_special_tokens=False)
    return len(text.encode()) / (time.perf_counter() - start)


def measure_corpus(corpus: Path) -> dict:
    """The time is the whole process's: reading, training the tokenizer, encoding and writing."""
    out = corpus.with_name("run")
    command = ["prepare", corpus, "--out", out, "--vocab-size", "1024", "--recall", "off"]
    first = with_peak_memory(*FASTWEIGHT, *command, "--json")
    seconds = first["wall_seconds"]
    cache = TokenCache.open(out / "data")
    bare = bare_bytes_per_second(cache)
    return {
        "megabytes": cache.bytes / 1e6,
        "documents": cache.documents,
        "seconds": seconds,
        "peak_mib": first["peak_mib"],
        "megabytes_per_second": cache.bytes / 1e6 / seconds,
        "bare_megabytes_per_second": bare / 1e6,
        "share_of_bare": cache.bytes / seconds / bare,
        "reuse_seconds": fastweight(*command)["wall_seconds"],
    }


def training_start_seconds(corpus: Path, rounds: int = 3) -> dict:
    """One step, its evaluation and its save, on the cache that `measure_corpus` left."""
    out = corpus.with_name("run")
    flags = ["--out", out, "--steps", "1", "--d-model", "64", "--layers", "1", "--recall", "off"]
    prepared = (out / "fastweight-run.json").read_bytes()

    def start(*paths: Path) -> float:
        seconds = fastweight("train", *paths, *flags)["wall_seconds"]
        (out / "fastweight-run.json").write_bytes(prepared)
        for folder in ("checkpoints", "best"):
            shutil.rmtree(out / folder)
        for log in out.glob("*.jsonl"):
            log.unlink()
        return seconds

    return {
        "cache_alone": statistics.median(start() for _ in range(rounds)),
        "corpus_named_again": statistics.median(start(corpus) for _ in range(rounds)),
    }


def measure(
    megabytes: Sequence[int] = (1, 100, 1000),
    line_megabytes: int = 200,
    small_files: int = 100_000,
    train: bool = True,
) -> dict:
    texts = standard_library()
    results = {}
    for size in megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            corpus = write_folder(Path(scratch, "corpus"), texts, size * 10**6)
            results[f"{size} MB"] = figures = measure_corpus(corpus)
            if train:
                figures["training_start_seconds"] = training_start_seconds(corpus)
    for name, write, size in (
        (f"one {line_megabytes} MB line", write_line, line_megabytes * 10**6),
        (f"{small_files} small files", write_small_files, small_files),
    ):
        if size:
            with tempfile.TemporaryDirectory() as scratch:
                results[name] = measure_corpus(write(Path(scratch, "corpus"), texts, size))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--megabytes", type=int, nargs="*")
    parser.add_argument("--line-megabytes", type=int)
    parser.add_argument("--small-files", type=int)
    parser.add_argument("--no-train", dest="train", action="store_false")
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
