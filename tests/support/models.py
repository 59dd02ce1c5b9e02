"""Small models to read and generate with, made in well under a second."""

import functools
import random

import numpy as np
import torch

from fastweight._api.model import Model
from fastweight._model.building import weights_digest
from fastweight._model.shape import TTTShape
from fastweight._model.ttt_network import TTTNetwork
from fastweight._optim.adamw import AdamW
from fastweight._recall.spelling import spelling_of
from fastweight._storage.model_folder import StoredModel, save_model
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.tokenizer import train_tokenizer
from support.caches import prepare
from support.forms import using_kernels
from support.networks import random_network
from support.recall import defined_evidence

WORDS = ("import", "harbour", "lantern", "quietly", "window", "漢字")
LOG_LINES = ("the lamp was lit at dusk", "    the tide went out again", "a ferry crossed the sound")


def prose(lines, seed=0):
    """Text that the trained model knows well."""
    rng = random.Random(seed)
    return "".join(f"{rng.choice(LOG_LINES)} {rng.choice(WORDS)}\n" for _ in range(lines))


@functools.cache
def tokenizer():
    return train_tokenizer([prose(200)], 350)


def stored(network):
    network.learn_spelling(spelling_of(tokenizer().vocabulary))
    return StoredModel(network.eval(), tokenizer(), 32, weights_digest(network.stored_tensors()))


@functools.cache
def vocabulary_of(tokenizer):
    return [tokenizer.token_bytes(id) for id in range(tokenizer.vocab_size)]


def random_model(seed=0, **options):
    network = random_network(
        tokenizer().vocab_size, 32, 2, tokenizer().start_token, seed, **options
    )
    return Model(stored(network))


@functools.cache
def trained_model():
    """It has read documents of three lines of `prose`."""
    torch.manual_seed(0)
    start = tokenizer().start_token
    sizes = {"vocab_size": tokenizer().vocab_size, "d_model": 32, "layers": 1}
    network = TTTNetwork(TTTShape(**sizes, start_token=start, recall="off"))
    ids = [id for seed in range(200) for id in (start, *tokenizer().encode(prose(3, seed)))]
    windows = torch.tensor(ids).unfold(0, 33, 1)
    optimizer = AdamW(network.named_parameters(), lr=0.01)
    for _ in range(120):
        batch = windows[torch.randint(len(windows), (8,))]
        network(batch[:, :-1], targets=batch[:, 1:])[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    return Model(stored(network))


def save(model, folder):
    save_model(folder, model._network, tokenizer(), {"window": 32})
    return folder


@torch.no_grad()
def plain_logits(network, ids, written=None, spelled_by=None):
    """From one ordinary forward pass. Recall goes by its definition, and sees `written` tokens."""
    evidence = None
    if network.recall_mode != "off":
        marked = [~id if id == network.shape.start_token else id for id in ids]
        marked[0] = ~ids[0]
        vocabulary, spec = vocabulary_of(spelled_by or tokenizer()), network.shape.recall_spec
        evidence = defined_evidence(marked, written, vocabulary=vocabulary, spec=spec)
    features = network(torch.tensor([ids]), evidence=evidence)[0]
    with using_kernels("off"):
        return network.logits(features[0])


def plain_losses(network, ids, **recall):
    """The loss of each token but the first."""
    logits, targets = plain_logits(network, ids[:-1], **recall), torch.tensor(ids[1:])
    return np.array(torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist())


def make_run(model, folder):
    """A run folder with `model` as its best, and `prose` as its validation text."""
    run = RunFolder(folder / "run")
    run.path.mkdir()
    run.run_file.write_text("{}")
    save(model, run.best)
    for name, seed in (("train.txt", 1), ("val.txt", 2)):
        (folder / name).write_text(prose(150, seed), encoding="utf-8")
    prepare([folder / "train.txt"], run.data, val=[folder / "val.txt"], tokenizer=tokenizer())
    return run.path
