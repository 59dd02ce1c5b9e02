"""Providing a mixer, and what happens without it."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import fastweight
import support.mixers
from fastweight import InputError
from fastweight._model.mixers import registry
from fastweight._versioned_files import write_versioned
from fastweight.nn import register_mixer
from support.commands import fastweight_json, refusal, warm_command
from support.mixers import Average
from support.networks import random_network
from support.runs import TINY, snapshot


def install(folder, package, entries, code=""):
    """Lay a package out as pip does."""
    about = folder / f"{package}-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(f"[fastweight.mixers]\n{entries}\n")
    (folder / f"{package}.py").write_text(code)


@pytest.fixture(scope="module")
def plugin_run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    code = Path(support.mixers.__file__).read_text().partition("for each in (Average")[0]
    install(folder / "site", "layers", "drift = layers:Average", code)
    install(folder / "site", "unrelated", "other = unrelated:Layer", "raise SystemExit(7)")
    paths = [str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    flags = ("--out", folder / "run", *TINY, "--steps", 9, "--stop-after", 4, "--mixer", "drift")
    subprocess.run(warm_command("train", corpus, *flags), env=environment, check=True, timeout=300)
    return folder / "run", environment


def test_a_package_provides_a_mixer_to_the_command_line(plugin_run):
    run, environment = plugin_run
    command = warm_command("generate", run, "--max-tokens", 3, "--json")
    assert "text" in json.loads(subprocess.check_output(command, env=environment, timeout=300))


def test_without_it_each_command_says_which_mixer_is_missing(plugin_run, corpus, tmp_path):
    run = plugin_run[0]
    before = snapshot(run)
    for command in (
        ("generate", run),
        ("eval", run, corpus),
        ("score", run, corpus),
        ("export", run, "--format", "hf", "--out", tmp_path / "hf"),
        ("train", "--out", run),
        ("train", corpus, "--out", tmp_path / "new", "--init-from", run),
        ("train", corpus, "--out", tmp_path / "new", "--mixer", "delta,drift"),
    ):
        message = refusal(*command)
        assert "'drift' is not registered" in message
        assert "register_mixer('drift', factory)" in message
        assert "fastweight.mixers" in message
    assert snapshot(run) == before
    assert not any(tmp_path.iterdir())
    assert fastweight_json("info", run)["settings"]["shape"]["mixer"] == "drift"


@pytest.mark.parametrize("name", ["bait", "bait:Layer", "bait.Layer"])
def test_a_name_in_a_model_is_never_imported(plugin_run, tmp_path, monkeypatch, name):
    model = shutil.copytree(plugin_run[0] / "best", tmp_path / "model")
    config = model / "config.json"
    content = json.loads(config.read_text().replace('"drift"', json.dumps(name)))
    del content["checksum"]  # Whoever sets a trap can also write a checksum that fits.
    write_versioned(config, content["format"], content["version"], content)
    (model / "bait.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(model)
    assert "not registered" in refusal("generate", model)
    assert not (tmp_path / "ran").exists()


def test_doubtful_entry_points_are_refused(tmp_path, monkeypatch):
    install(tmp_path, "first_layers", "twice = first_layers:A\nbroken = first_layers:Absent")
    install(tmp_path, "second_layers", "twice = second_layers:B")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="first_layers:A and second_layers:B"):
        registry.find_mixer("twice")
    with pytest.raises(InputError, match=r"first_layers:Absent \(AttributeError"):
        registry.find_mixer("broken")


@pytest.mark.parametrize(
    ("name", "factory", "cause"),
    [
        ("delta", Average, "kept for fastweight"),
        ("ttt-mlp", Average, "kept for fastweight"),
        ("a,b", Average, "cannot name"),
        (Average, "swapped", "cannot name"),
        ("instance", Average(4), "class or a function"),
        ("nothing", None, "class or a function"),
    ],
)
def test_bad_registrations_are_refused(name, factory, cause):
    with pytest.raises(InputError, match=cause):
        register_mixer(name, factory)


def test_registering_again_replaces_the_factory_and_says_so(caplog):
    for _ in range(2):
        register_mixer("again", Average)
    assert not caplog.text
    register_mixer("again", support.mixers.Stateless)
    assert "registered before" in caplog.text
    assert type(random_network(mixer="again").blocks[0].mixer) is support.mixers.Stateless


def test_heads_reach_the_factories_that_have_the_keyword():
    register_mixer("own-default", lambda d_model, heads=7: support.mixers.Hoarder(d_model, heads))
    for heads, expected in ((None, [2, 7, None]), (5, [5, 5, None])):
        network = random_network(layers=3, mixer="hoarder,own-default,average", heads=heads)
        assert [getattr(block.mixer, "heads", None) for block in network.blocks] == expected


def returning(result):
    class Layer(Average):
        def forward(self, x, state, resets):
            return result(x, state)

    return Layer


def having(make):
    def factory(d_model):
        mixer = Average(d_model)
        mixer.extra = make()
        return mixer

    return factory


def frozen_from_numpy():
    return torch.nn.Parameter(torch.tensor(np.random.default_rng().random(3)), requires_grad=False)


class Cache(Average):
    def __init__(self, d_model):
        super().__init__(d_model)
        self.register_buffer("positions", torch.arange(0))

    def forward(self, x, state, resets):
        self.positions = torch.arange(x.shape[1])
        return super().forward(x, state, resets)


class RunningMean(Average):
    def __init__(self, d_model):
        super().__init__(d_model)
        self.mean = torch.nn.Parameter(torch.zeros(d_model), requires_grad=False)

    def forward(self, x, state, resets):
        if self.training:
            self.mean.data.lerp_(x.mean((0, 1)), 0.1)
        return super().forward(x - self.mean, state, resets)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (RunningMean, "changes the frozen parameter mean"),
        (having(lambda: torch.nn.Buffer(torch.ones(1).expand(3))), "expanded view as extra"),
        (returning(lambda x, state: (x.double(), state)), "not torch.float64"),
        (functools.cache(lambda d_model: Average(d_model)), "the same module"),
        (having(lambda: torch.nn.LazyLinear(4)), "lazy parameter, extra.weight"),
        (having(lambda: torch.nn.Parameter(torch.ones(3) * 1j)), "complex parameter, extra"),
        (having(frozen_from_numpy), "other values for extra"),
        (Cache, "resizes positions"),
        (lambda d_model: None, "must return a torch.nn.Module"),
        (lambda: None, "could not be built at width 64 .TypeError"),
        (returning(lambda x, state: x), "must return a pair"),
        (returning(lambda x, state: (x[:, -1], state)), "its input's shape"),
        (returning(lambda x, state: (x, (x, 3))), "tuple of tensors"),
        (returning(lambda x, state: (x, x[None, :, -1])), "batch on the first axis"),
        (returning(lambda x, s: (x, torch.ones(len(x)) if s is None else s.add_(1))), "modifies"),
    ],
)
def test_a_slip_in_a_mixer_is_named_before_any_text_is_read(corpus, tmp_path, factory, cause):
    register_mixer("slip", factory)
    with pytest.raises(InputError, match=f"mixer 'slip' .*{cause}"):
        fastweight.train(corpus, tmp_path / "run", mixer="slip")
    assert not (tmp_path / "run").exists()


def test_a_mixer_too_wide_for_a_specimen_is_tried_before_training(corpus, tmp_path):
    register_mixer("wide", RunningMean)
    with pytest.raises(InputError, match="changes the frozen parameter"):
        fastweight.train(corpus, tmp_path, mixer="wide", d_model=800, layers=1, steps=1)
