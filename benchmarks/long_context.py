"""Loss far beyond the training window, and memory as one document grows."""

import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import fastweight
from benchmarks.corpora import print_figures, read_texts, temporary_split
from fastweight._api.sources import Sources

MULTIPLE = 100


def loss_by_distance(model, text, targets):
    """The same tokens are scored after both lengths of context, so that only the length differs."""
    window, start = model._stored.window, model._tokenizer.start_token
    ids, scored = np.array(model._tokenizer.encode(text)), window // 4
    ends = np.linspace(MULTIPLE * window, len(ids), targets, dtype=int)

    def losses(length):
        rows = (np.concatenate([[~start], ids[end - length : end]]) for end in ends)
        return np.array([model._scorer(False).read(row).losses[-scored:].mean() for row in rows])

    near, far = losses(window).astype(float), losses(MULTIPLE * window).astype(float)
    return {
        "window": window,
        "tokens_scored": scored * targets,
        "loss_at_window_end": near.mean(),
        f"loss_at_{MULTIPLE}_windows": far.mean(),
        "standard_error_of_difference": (far - near).std(ddof=1) / targets**0.5,
    }


def memory_by_position(model, text, megabytes):
    with tempfile.TemporaryDirectory() as folder:
        path, data = Path(folder, "long.txt"), text.encode()
        with path.open("wb") as file:
            for _ in range(megabytes * 10**6 // len(data) + 1):
                file.write(data)
        process, tokens, samples, start = psutil.Process(), 0, [], time.perf_counter()
        for part in model._scored(Sources(path, None, {}), model._scorer(False)):
            tokens += len(part.losses)
            samples.append(process.memory_info().rss / 2**20)
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / (time.perf_counter() - start),
        "peak_mib_by_quarter": [float(part.max()) for part in np.array_split(samples, 4)],
    }


def measure(run: Path, targets=60, megabytes=2) -> dict:
    with temporary_split() as (_, held_out):
        text = "".join(read_texts(held_out))
    model = fastweight.load(run, device="cpu")
    return {
        "one_document": memory_by_position(model, text, megabytes),
        **loss_by_distance(model, text, targets),
    }


if __name__ == "__main__":
    print_figures(measure)
