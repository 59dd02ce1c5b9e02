"""A tiny set-up for `fastweight train-semantic`."""

import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from support.axiom import GOLDEN
from support.commands import fastweight
from support.corpora import prose, write_files


@pytest.fixture(autouse=True)
def one_thread():
    """Import this to use it. On models this small, threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


class Project:
    """A corpus and a checkpoint path. Variables are given in lower case, without AXIOM_."""

    def __init__(self, folder, **variables):
        self.corpus = write_files(folder / "corpus", {"b.txt": prose(2, 6), "a.txt": prose(1, 6)})
        self.weights = folder / "out" / "model.bin"
        self.sidecar = self.weights.with_suffix(".meta.json")
        self.optim = self.weights.with_suffix(".bin.optim")
        self.run = self.weights.with_suffix(".bin.run")
        self.variables = {
            "corpus_out": self.corpus,
            "bpe": GOLDEN / "tokenizer.json",
            "bpe_ckpt": self.weights,
            "dmodel": 8,
            "nlayers": 1,
            "train_win": 16,
            "step_cap": 10,
            "warmup_steps": 4,
            "lr": 0.01,
        } | variables

    def environment(self, **changes):
        """A variable given as None is unset."""
        variables = (self.variables | changes).items()
        ours = {f"AXIOM_{name.upper()}": str(v) for name, v in variables if v is not None}
        return {k: v for k, v in os.environ.items() if not k.startswith("AXIOM_")} | ours

    def invoke(self, **changes):
        with mock.patch.dict(os.environ, self.environment(**changes), clear=True):
            return fastweight("train-semantic")

    def train(self, **changes):
        outcome = self.invoke(**changes)
        assert outcome.status == 0, outcome.stderr
        return outcome

    def refusal(self, **changes):
        """The message, having checked that the three files are as they were."""
        before = self.files()
        outcome = self.invoke(**changes)
        assert (outcome.status, outcome.stdout) == (2, ""), outcome
        assert self.files() == before
        return outcome.stderr.partition("error: ")[2]

    def files(self):
        paths = (self.weights, self.sidecar, self.optim)
        return [path.read_bytes() if path.exists() else None for path in paths]

    def put_files(self, contents):
        self.weights.parent.mkdir(exist_ok=True)
        for path, content in zip((self.weights, self.sidecar, self.optim), contents, strict=True):
            path.write_bytes(content)

    def meta(self):
        return json.loads(self.sidecar.read_bytes())

    def updates(self):
        return load_file(self.optim)["__step_t__"].item()

    def metrics(self):
        return [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]
