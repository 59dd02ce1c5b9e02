"""Held-out loss after `train --base`, beside the base's own and a small model's."""

import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastweight
from benchmarks.bench import BASE, Bench, Trained
from benchmarks.corpora import sample_texts
from benchmarks.page import Table, rounded

LONGEST = 20_000
"""Characters of a file, which all fit in the base's own context."""

Nats = Callable[[list[str]], float]


def base_alone() -> Nats:
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(BASE, split_special_tokens=True)

    @torch.no_grad()
    def nats_of(text: str) -> float:
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]])
        return model(ids, labels=ids, use_cache=False).loss.item() * (ids.numel() - 1)

    return lambda texts: sum(map(nats_of, texts))


def ours(trained: Trained, precision: str = "auto") -> Nats:
    model = fastweight.load(trained.run, precision=precision)
    return lambda texts: model.evaluate(text=texts).nats


def measure(bench: Bench) -> Table:
    texts = sample_texts(bench.cyclopts.held_out, bench.scaled(60_000, 1000), LONGEST)
    size = len("".join(texts).encode())
    small, on_base = bench.train(bench.cyclopts), bench.train_on_base()
    table = [["Model", "Loss", "Scoring, bytes/s"]]
    for name, nats_of in (
        ("Small, no base", ours(small)),
        ("The base alone", base_alone()),
        ("The base with recall", ours(on_base)),
        ("The same, `--precision fp32`", ours(on_base, "fp32")),
    ):
        start = time.perf_counter()
        nats = nats_of(texts)
        table.append([name, f"{nats / size:.4f}", rounded(size / (time.perf_counter() - start))])
    return table
