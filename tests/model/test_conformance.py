"""`check_mixer` passes sound mixers, and names the fault of each unsound one."""

import subprocess
from pathlib import Path

import pytest
import torch

from fastweight import InputError
from fastweight._model.mixers.built_in import BUILT_IN
from fastweight.nn import TTTLayer, register_mixer
from fastweight.testing import check_mixer
from support.commands import refusal
from support.forms import using_kernels
from support.mixers import Average
from support.runs import TINY, metrics, write_corpus
from support.warm import warm_python


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize(("kernels", "is_odd"), [("", False), ("", True), ("off", True)])
def test_every_built_in_mixer_conforms(name, kernels, is_odd):
    odd = {"d_model": 50, "heads": 5 if name.startswith("ttt") else 3}
    with using_kernels(kernels):
        check_mixer(name, **odd if is_odd else {})


@pytest.mark.parametrize("name", ["mixed", "stateless", "public-layer"])
def test_sound_mixers_of_users_conform_and_the_callers_random_numbers_are_left_alone(name):
    register_mixer("public-layer", TTTLayer)
    before = torch.get_rng_state()
    check_mixer(name, d_model=16)
    assert torch.equal(torch.get_rng_state(), before)


class Peeks(Average):
    def forward(self, x, state, resets):
        return super().forward(x + 0.01 * x.roll(-1, 1), state, resets)


class PeeksInTraining(Average):
    def forward(self, x, state, resets):
        return super().forward(x - x.mean(1, keepdim=True) if self.training else x, state, resets)


class SeesTheNextToken(Average):
    def forward(self, x, state, resets):
        return x.roll(-1, 1), None


@pytest.mark.parametrize("mixer", [SeesTheNextToken, PeeksInTraining])
def test_train_refuses_one_that_looks_ahead(mixer, corpus, tmp_path):
    register_mixer(name := mixer.__name__, mixer)
    assert "causality" in refusal("train", corpus, "--out", tmp_path, *TINY, "--mixer", name)


class IgnoresResets(Average):
    def forward(self, x, state, resets):
        return super().forward(x, state, torch.zeros_like(resets))


class StartsElsewhere(Average):
    def forward(self, x, state, resets):
        return super().forward(x, torch.ones_like(x[:, 0]) if state is None else state, resets)


class ResetsEveryRow(Average):
    def forward(self, x, state, resets):
        return super().forward(x, state, resets.any(0).expand_as(resets))


class DropsItsState(Average):
    def forward(self, x, state, resets):
        return super().forward(x, None, resets)


class JoinsBadly(Average):
    """Its shortcut for one token trusts the first row's age to be that of every row."""

    def forward(self, x, state, resets):
        average, age = state or (None, torch.zeros(len(x)))
        y, average = super().forward(x, average, resets)
        return y * (age == age[0])[:, None, None], (average, age + x.shape[1])


class CountsStepsInPython(Average):
    steps = 0

    def forward(self, x, state, resets):
        self.steps += self.training
        return super().forward(x * (1 + self.steps), state, resets)


class Silent(Average):
    def forward(self, x, state, resets):
        return 0 * x, state


class AlwaysDropsOut(Average):
    def forward(self, x, state, resets):
        return super().forward(torch.nn.functional.dropout(x, 0.1), state, resets)


class KeepsItsState(Average):
    def forward(self, x, state, resets):
        return super().forward(x, state, resets)[0]


@pytest.mark.parametrize(
    ("factory", "law"),
    [
        (Peeks, "causality:"),
        (PeeksInTraining, "causality in training mode"),
        (IgnoresResets, "resets: the input before"),
        (StartsElsewhere, "resets: .* with no state"),
        (ResetsEveryRow, "batches"),
        (DropsItsState, "splits"),
        (JoinsBadly, "decoding"),
        (CountsStepsInPython, "exact resume"),
        (Silent, "its output"),
        (AlwaysDropsOut, "its output: .* two outputs"),
    ],
)
def test_each_fault_is_named(factory, law):
    register_mixer(factory.__name__, factory)
    with pytest.raises(AssertionError, match=f"'{factory.__name__}' fails the check of {law}"):
        check_mixer(factory.__name__, d_model=16)


def test_a_slip_in_the_interface_fails_the_check_too():
    register_mixer("keeps-its-state", KeepsItsState)
    with pytest.raises(AssertionError, match="must return a pair"):
        check_mixer("keeps-its-state")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("nothing", {}, "not registered"),
        ("delta,attention", {}, "one mixer"),
        ("average", {"heads": 2}, "no `heads`"),
        ("delta", {"d_model": 0}, "at least 2"),
    ],
)
def test_a_check_that_cannot_be_made_is_refused(name, options, cause):
    with pytest.raises(InputError, match=cause):
        check_mixer(name, **options)


def test_the_example_is_short_and_resumes_to_the_same_weights(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "own_mixer.py"
    assert len(example.read_text().splitlines()) < 60
    command = [warm_python(), example, write_corpus(tmp_path / "text"), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert metrics(tmp_path / "killed") == metrics(tmp_path / "undisturbed")
    assert (tmp_path / "killed" / "events.jsonl").read_text().count('"start"') == 2
