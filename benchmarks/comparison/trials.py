"""The single measurements. Each takes a pattern of mixers and gives JSON values."""

import logging
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

import fastweight
from benchmarks import commands
from benchmarks.associative_recall import accuracy_after_training
from benchmarks.corpora import read_texts
from benchmarks.quality import NO_RECALL, train_and_score
from fastweight._model.state import flatten_state

NETWORK = {"d_model": 96, "layers": 2, "vocab_size": 1024, "recall": "off"}
TOKENS_PER_STEP = 1024
CONTEXTS = (4, 16, 64, 256, 1024, 4096)
PASSAGES = 5
RECALL_STEPS = 900


class Corpus(NamedTuple):
    train: Path
    held_out: Path


class Tuning(NamedTuple):
    window: int
    lr: float


def best(scores: dict[Tuning, float]) -> Tuning:
    return min(scores, key=scores.get)


def use_one_thread() -> None:
    torch.set_num_threads(1)
    logging.getLogger("fastweight").setLevel(logging.WARNING)


def _settings(mixer: str, tuning: Tuning, steps: int) -> dict:
    length = {"steps": steps, "eval_every": steps, "batch_size": TOKENS_PER_STEP // tuning.window}
    return {"mixer": mixer, **NETWORK, **length, **tuning._asdict()}


def validation_loss(mixer: str, corpus: Corpus, tuning: Tuning, steps: int, seed: int) -> float:
    """On the run's own share of the training text, so that tuning never sees the held-out text."""
    with tempfile.TemporaryDirectory() as run:
        settings = _settings(mixer, tuning, steps)
        return fastweight.train(corpus.train, run, seed=seed, **settings).best_loss


def at_equal_tokens(mixer: str, corpus: Corpus, tuning: Tuning, steps: int, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as run:
        trained = fastweight.train(corpus.train, run, seed=seed, **_settings(mixer, tuning, steps))
        model = fastweight.load(run, device="cpu")
        return {
            "nats_per_byte": model.evaluate(corpus.held_out).nats_per_byte,
            "by_position": loss_by_position(model, read_texts(corpus.held_out)),
            "parameters": trained.parameters,
        }


@torch.no_grad()
def loss_by_position(model: fastweight.Model, texts: list[str]) -> list[float]:
    """For each of CONTEXTS, the same tokens at positions from that to twice that."""
    network, tokenizer, longest = model._network, model._tokenizer, CONTEXTS[-1]
    documents = [torch.tensor(tokenizer.encode(text)) for text in texts]
    size = 2 * longest + 1
    passages = [each.unfold(0, size, size) for each in documents if len(each) >= size]
    passages = torch.cat(passages)[:PASSAGES]
    scored = passages[:, -longest:].flatten().tolist()
    size_in_bytes = sum(len(tokenizer.token_bytes(token)) for token in scored)
    losses = []
    for context in CONTEXTS:
        total = 0.0
        for passage in passages:
            rows = passage[longest - context :].unfold(0, 2 * context + 1, context)
            features = network(rows[:, :-1])[0][:, context:]
            total += network.token_losses(features, rows[:, context + 1 :]).sum().item()
        losses.append(total / size_in_bytes)
    return losses


def recall_accuracy(mixer: str, lr: float, seed: int) -> float:
    return accuracy_after_training(RECALL_STEPS, seed, mixer, d_model=64, lr=lr, batch_pairs=512)


def at_equal_time(mixer: str, corpus: Corpus, tuning: Tuning, seconds: float, seed: int) -> dict:
    """The recipe chooses the size, the vocabulary and the batch."""
    flags = ("--mixer", mixer, "--window", tuning.window, "--lr", tuning.lr, *NO_RECALL)
    return train_and_score(*corpus, seconds, seed, *flags)


def speed_and_state(mixer: str, corpus: Corpus, tuning: Tuning, steps: int, seed: int) -> dict:
    settings = _settings(mixer, tuning, steps) | {"seed": seed}
    flags = [part for name, x in settings.items() for part in (f"--{name.replace('_', '-')}", x)]
    with tempfile.TemporaryDirectory() as run:
        trained = commands.fastweight("train", corpus.train, "--out", run, *flags)
        network = fastweight.load(run, device="cpu")._network
    tokens = torch.randint(1, network.shape.vocab_size, (1, 1000))
    with torch.no_grad():
        state = network(tokens)[1]
    decode, start = network.decoder([state]), time.perf_counter()
    for token in tokens[0].tolist():
        decode([token])
    return {
        "decoding": tokens.numel() / (time.perf_counter() - start),
        "training": trained["tokens_per_second"],
        "state_bytes": sum(each.nbytes for each in flatten_state(state).values()),
    }
