"""Tiny corpora and runs, and ways to compare them."""

import json
import random
import time

from safetensors.torch import load_file

CACHE_VARIABLES = ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA")
TINY = ("--d-model", 32, "--layers", 1, "--window", 16, "--batch-size", 6, "--vocab-size", 280)


def write_corpus(folder, documents=30, seed=0):
    """Sentences from a small grammar, so that there is something to learn within a few steps."""
    choose = random.Random(seed).choice
    parts = (["the cat", "a dog", "my aunt"], ["sees", "likes", "paints"], ["fish", "naïve art"])
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(documents):
        lines = (" ".join(map(choose, parts)) + ".\n" for _ in range(6))
        (folder / f"{index:02}.txt").write_text("".join(lines), encoding="utf-8")
    return folder


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def wait_for_steps(run, count, process):
    while not (run / "metrics.jsonl").exists() or (
        (run / "metrics.jsonl").read_text().count("\n") < count
    ):
        assert process.poll() is None
        time.sleep(0.01)


def checkpoints(run):
    return sorted((run / "checkpoints").glob("step-*"))


def tensors(run):
    """Every tensor of the newest checkpoint and the best model, as bytes."""
    files = [*checkpoints(run)[-1].glob("*.safetensors"), run / "best" / "model.safetensors"]
    return {
        (file.parent.name, file.stem.split("-")[0], name): tensor.numpy().tobytes()
        for file in files
        for name, tensor in load_file(file).items()
    }


def assert_same_run(found, expected):
    assert (found / "metrics.jsonl").read_text() == (expected / "metrics.jsonl").read_text()
    assert tensors(found) == tensors(expected)


def snapshot(folder):
    """The content and modification time of every file but the lock."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
