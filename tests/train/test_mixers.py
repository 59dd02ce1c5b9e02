"""Runs with other mixers than the default, from the first step to a saved memory."""

import pytest
import torch
from safetensors.torch import load_file

import fastweight
from fastweight._model.mixers import registry
from fastweight._model.mixers.user_kind import UserKind
from fastweight.nn import register_mixer
from support.commands import fastweight as command
from support.commands import fastweight_json, refusal
from support.mixers import Average, Mixed
from support.runs import assert_same_run, metrics, write_corpus
from support.tolerances import MEAN_LOSS_ROUNDING

SMALL = ("--d-model", 32, "--window", 16, "--batch-size", 6, "--vocab-size", 280, "--steps", 40)
SMALL += ("--dropout", 0.1, "--seed", 5)
TEXT = "my aunt paints fish.\nthe cat sees naïve art.\n" * 6


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("val"), documents=4, seed=1)


@pytest.fixture(
    scope="module",
    params=["attention", "delta,delta,attention", "ttt-linear,ttt-mlp", "delta,mixed"],
)
def trained(request, corpus, val, tmp_path_factory):
    """A run, and the flags that made it."""
    run = tmp_path_factory.mktemp("run")
    flags = (corpus, *SMALL, "--mixer", request.param, "--val", val, "--precision", "fp32")
    fastweight_json("train", *flags, "--out", run)
    return run, flags


def test_it_learns_and_validation_is_what_eval_measures(trained, val):
    info = fastweight_json("info", trained[0])
    assert info["best_loss"] < metrics(trained[0])[0]["loss"] / 3
    assert fastweight_json("eval", trained[0], val)["loss"] == pytest.approx(
        info["best_loss"], abs=MEAN_LOSS_ROUNDING
    )


def test_it_resumes_exactly(trained, tmp_path):
    run, flags = trained
    fastweight_json("train", *flags, "--out", tmp_path, "--stop-after", 17)
    fastweight_json("train", "--out", tmp_path)
    assert_same_run(tmp_path, run)


def test_a_batch_of_prompts_gives_what_each_gives_alone(trained):
    model, prompts = fastweight.load(trained[0]), ["", "a do", TEXT]
    greedy = {"temperature": 0, "max_tokens": 20}
    assert model.generate(prompts, **greedy) == [model.generate(p, **greedy) for p in prompts]


@pytest.mark.parametrize("adapt", [False, 0.003])
def test_a_saved_memory_goes_on_exactly(trained, tmp_path, adapt):
    model, other = fastweight.load(trained[0]), fastweight.load(trained[0])
    memory = model.read(text=TEXT, adapt=adapt)
    memory.save(tmp_path / "memory")
    model.read(text=TEXT, memory=memory).save(tmp_path / "kept")
    other.read(text=TEXT, memory=other.load_memory(tmp_path / "memory")).save(tmp_path / "loaded")
    assert (tmp_path / "kept").read_bytes() == (tmp_path / "loaded").read_bytes()
    assert not any("reservoir" in name for name in load_file(tmp_path / "kept"))


def test_adapting_helps_on_new_text(trained):
    model, text = fastweight.load(trained[0]), "zebras yawn loudly.\n" * 30
    assert model.evaluate(text=text, adapt=0.003).loss < 0.8 * model.evaluate(text=text).loss


def test_fine_tuning_keeps_the_network_under_another_seed_and_window(
    trained, corpus, val, tmp_path
):
    flags = ("--init-from", trained[0], "--val", val, "--seed", 9, "--window", 32, "--lr", 1e-9)
    fastweight_json("train", corpus, "--out", tmp_path, *flags, "--steps", 2, "--stop-after", 1)
    fastweight_json("train", "--out", tmp_path)
    base, tuned = (fastweight.load(run)._network for run in (trained[0], tmp_path))
    assert tuned.shape == base.shape
    torch.testing.assert_close(dict(tuned.named_parameters()), dict(base.named_parameters()))


def test_info_and_the_report_name_the_mixers(trained, tmp_path):
    run, flags = trained
    label = f"ttt ({flags[flags.index('--mixer') + 1]})"
    assert label in command("info", run).stdout
    assert command("report", run, "--out", tmp_path / "page.html").status == 0
    assert label in (tmp_path / "page.html").read_text()


class RandomFeatures(Average):
    def __init__(self, d_model):
        super().__init__(d_model)
        self.register_buffer("basis", torch.randn(d_model, d_model), persistent=False)

    def forward(self, x, state, resets):
        return super().forward(x @ self.basis, state, resets)


def test_buffers_that_are_not_stored_are_built_again_from_the_first_seed(corpus, val, tmp_path):
    register_mixer("random-features", RandomFeatures)
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    flags = (corpus, "--val", val, "--precision", "fp32")
    loss = fastweight_json("train", *flags, "--out", base, *SMALL, "--mixer", "random-features")
    tuning = ("--init-from", base, "--seed", 9, "--lr", 1e-9, "--steps", 1)
    fastweight_json("train", *flags, "--out", tuned, *tuning)
    for run in (base, tuned):
        found = fastweight_json("eval", run, val)["loss"]
        assert found == pytest.approx(loss["best_loss"], abs=MEAN_LOSS_ROUNDING)


@pytest.fixture(scope="module")
def mixed_run(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("mixed")
    fastweight_json("train", corpus, "--out", run, *SMALL, "--mixer", "mixed", "--stop-after", 3)
    return run


def test_buffers_are_stored_and_frozen_weights_are_not(mixed_run):
    files = list(mixed_run.rglob("*.safetensors"))
    assert files
    assert not any("reservoir" in name for file in files for name in load_file(file))
    assert fastweight.load(mixed_run)._network.blocks[0].mixer.centre.any()


def other_frozen_weights(d_model):
    mixer = Mixed(d_model)
    mixer.reservoir *= 2
    return mixer


def another_parameter(d_model):
    mixer = Mixed(d_model)
    mixer.gain = torch.nn.Parameter(torch.ones(3))
    return mixer


@pytest.mark.parametrize(
    ("factory", "cause"),
    [(other_frozen_weights, "other frozen weights"), (another_parameter, "gain is absent in the")],
)
def test_a_mixer_whose_code_has_changed_is_refused(mixed_run, monkeypatch, factory, cause):
    monkeypatch.setitem(registry._registered, "mixed", UserKind("mixed", factory))
    assert cause in refusal("generate", mixed_run)
    assert cause in refusal("train", "--out", mixed_run)


def test_a_users_mixer_is_not_exported_without_its_code(mixed_run, tmp_path):
    message = refusal("export", mixed_run, "--format", "hf", "--out", tmp_path / "hf")
    assert "the mixer 'mixed'" in message
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--mixer", "atention"), "Did you mean attention?"),
        (("--mixer", "delta,,attention"), "names with commas between"),
        (("--mixer", "ttt-linear", "--d-model", 33), "multiple of 2, not 33"),
        (("--mixer", "delta,ttt-mlp", "--d-model", 64, "--heads", 3), "multiple of 6, not 64"),
        (("--mixer", "delta,delta,attention", "--layers", 2), "names 3 layers"),
        (("--mixer", "attention", "--arch", "axiom"), "--mixer means nothing to axiom"),
        (("--heads", 2, "--arch", "axiom"), "--heads means nothing to axiom"),
        (("--heads", 2, "--mixer", "average"), "--heads means nothing to average"),
        (("--heads", 0), "at least 1"),
    ],
)
def test_bad_flags_leave_nothing_behind(corpus, tmp_path, flags, cause):
    assert cause in refusal("train", corpus, "--out", tmp_path / "run", *flags)
    assert not any(tmp_path.iterdir())


def test_the_mixers_of_a_run_cannot_change(mixed_run, corpus, tmp_path):
    assert "but it has mixed" in refusal("train", "--out", mixed_run, "--mixer", "delta")
    tune = ("train", corpus, "--out", tmp_path / "run", "--init-from", mixed_run)
    assert "has mixed" in refusal(*tune, "--mixer", "delta")


def test_a_list_of_mixers_and_their_heads_reach_the_layers(corpus, tmp_path):
    settings = {"mixer": ["delta", "attention"], "heads": 4, "layers": 3, "d_model": 32}
    fastweight.train(corpus, tmp_path, steps=1, **settings)
    mixers = [block.mixer for block in fastweight.load(tmp_path)._network.blocks]
    found = [(type(each).__name__, each.heads) for each in mixers]
    assert found == [("TTTLayer", 4), ("Attention", 4), ("TTTLayer", 4)]


@pytest.mark.parametrize(
    ("settings", "width", "heads"),
    [({"heads": 5}, 70, 5), ({"d_model": 100}, 100, 2), ({"d_model": 134}, 134, 1)],
)
def test_the_width_and_the_heads_of_ttt_linear_fit_each_other(
    corpus, tmp_path, settings, width, heads
):
    fastweight.train(corpus, tmp_path, steps=1, mixer="ttt-linear", **settings)
    model = fastweight.load(tmp_path)
    mixer = model._network.blocks[0].mixer
    assert (mixer.d_model, mixer.heads, model._stored.window) == (width, heads, 512)
