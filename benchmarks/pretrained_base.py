"""Held-out loss after two minutes of `train --base`, beside the base's own through transformers.

python -m benchmarks.pretrained_base FOLDER SUFFIX...   # a code base, such as: src .py .cpp .h
python -m benchmarks.pretrained_base FOLDER             # a folder with train.txt and val.txt
"""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastweight
from benchmarks import commands

BASE = "HuggingFaceTB/SmolLM2-135M"
HELD_OUT_ONE_IN = 10
HELD_OUT_CHARACTERS = 120_000
"""The base is slow, so files are drawn until there is this much, and a long text is cut here."""


def split_code(folder: Path, suffixes: list[str], train: Path) -> list[str]:
    """Copy the files to train on, and return some of the others, whole."""
    held_out = {}
    for path in folder.rglob("*"):
        if path.suffix in suffixes and path.is_file():
            name = path.relative_to(folder)
            number = int.from_bytes(hashlib.sha256(name.as_posix().encode()).digest()[:4])
            if number % HELD_OUT_ONE_IN:
                (train / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, train / name)
            elif text := path.read_text("utf-8"):
                held_out[number] = text
    texts: list[str] = []
    for number in sorted(held_out):
        if sum(map(len, texts)) < HELD_OUT_CHARACTERS:
            texts.append(held_out[number])
    return texts


@torch.no_grad()
def nats_of_base(model, ids: list[int], context: int) -> float:
    """The window moves by half its length, so each token sees at least that much."""
    nats, scored = 0.0, 1
    while scored < len(ids):
        start = max(0, scored - context // 2) if scored > 1 else 0
        window = torch.tensor(ids[start : start + context])
        hidden = model.base_model(window[None]).last_hidden_state[0, scored - start - 1 : -1]
        for rows, targets in zip(
            hidden.split(256), window[scored - start :].split(256), strict=True
        ):
            logits = model.get_output_embeddings()(rows)
            nats += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        scored = start + len(window)
    return nats


def measure(folder: Path, suffixes: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        train, run = Path(scratch, "train"), Path(scratch, "run")
        if suffixes:
            texts = split_code(folder, suffixes, train)
        else:
            train = folder / "train.txt"
            texts = [(folder / "val.txt").read_text("utf-8")[: HELD_OUT_CHARACTERS // 2]]
        trained = commands.fastweight(
            "train", train, "--base", BASE, "--time", "120s", "--out", run
        )
        run_bytes = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
        model = fastweight.load(run)
        ours = model.evaluate(text=texts)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(BASE, split_special_tokens=True)
    documents = [[tokenizer.bos_token_id, *tokenizer.encode(text)] for text in texts]
    figures = {
        "training": trained["stderr"].partition("Text:")[2].partition("\n")[0].strip(),
        "wall_seconds": trained["wall_seconds"],
        "steps": trained["step"],
        "run_megabytes": run_bytes / 1e6,
        "held_out": {"documents": len(texts), "bytes": ours.bytes, "tokens": ours.tokens},
        "nats_per_byte": ours.nats_per_byte,
    }
    for context in (base.config.max_position_embeddings, model._network.shape.context):
        nats = sum(nats_of_base(base, ids, context) for ids in documents)
        figures[f"base_at_{context}"] = {
            "nats_per_byte": nats / ours.bytes,
            "reduction": 1 - ours.nats / nats,
        }
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]), sys.argv[2:]), indent=2))
