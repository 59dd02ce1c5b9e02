import contextlib
import itertools
import math
import random
import statistics

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import fastweight as api
from fastweight._recall.gate import gated_loss, log_probs
from fastweight._tokens.token_cache import TokenCache
from fastweight._train import validation
from support.commands import fastweight, fastweight_json, refusal
from support.faults import in_each_pass
from support.float64_steps import UNALTERED_GRADIENTS, steps_in_float64
from support.runs import TINY, checkpoints, metrics, snapshot, tensors, write_corpus
from support.tolerances import MEAN_LOSS_ROUNDING


def train(corpus, run, *options):
    return fastweight_json("train", corpus, "--out", run, *TINY, *options)


def losses(run):
    return [line["loss"] for line in metrics(run)]


@pytest.fixture
def inject():
    with contextlib.ExitStack() as stack:
        yield lambda fault: stack.enter_context(in_each_pass(fault))


def test_it_learns_and_reports_the_loss_that_eval_finds(corpus, tmp_path):
    val = write_corpus(tmp_path / "val", documents=4, seed=9)
    result = train(corpus, tmp_path / "run", "--steps", 80, "--val", val, "--precision", "fp32")
    lines = metrics(tmp_path / "run")
    assert lines[0]["lr"] > 0
    assert lines[-1]["loss"] < lines[0]["loss"] / 5
    assert result["best_loss"] == min(line.get("val_loss", math.inf) for line in lines)
    scored = fastweight_json("eval", tmp_path / "run", val)
    assert scored["loss"] == pytest.approx(result["best_loss"], abs=MEAN_LOSS_ROUNDING)
    best = lines[result["best_step"] - 1]
    assert scored["bits_per_byte"] == pytest.approx(
        best["val_bits_per_byte"], abs=MEAN_LOSS_ROUNDING
    )


def test_random_symbols_are_never_scored_below_their_entropy(tmp_path):
    generator = random.Random(0)
    for name, size in (("train", 60_000), ("test", 20_000)):
        (tmp_path / name).write_text("".join(generator.choices("abcdefgh", k=size)))
    settings = {"steps": 150, "vocab_size": 257, "d_model": 64, "layers": 2, "window": 32}
    api.train(tmp_path / "train", tmp_path / "run", batch_size=8, **settings)
    found = api.load(tmp_path / "run").evaluate(tmp_path / "test").nats_per_byte
    # Without seeing ahead, a model can beat the entropy only by the luck of the sample.
    assert math.log(8) - 0.002 < found < math.log(8) + 0.05


def test_an_epoch_trains_on_every_token_once(corpus, tmp_path, inject):
    seen = []
    inject(lambda hidden, targets: seen.append(targets))
    assert train(corpus, tmp_path, "--epochs", 2)["stop_reason"] == "epochs"
    stream = TokenCache.open(tmp_path / "data").train
    targets = torch.cat(seen).flatten()
    assert sorted(targets[targets >= 0].tolist()) == sorted(2 * stream.read(0, 10**6).tolist())


@pytest.mark.parametrize("last_token_only", [False, True])
def test_micro_batches_give_the_same_gradient(corpus, tmp_path, last_token_only):
    settings = {"d_model": 32, "layers": 1, "window": 50, "batch_size": 32, "dropout": 0}
    settings |= {"optimizer": "adamw", "precision": "fp32", "last_token_only": last_token_only}
    moments = []
    for size in (1, 32):
        api.train(corpus, tmp_path / str(size), steps=3, micro_batch=size, **settings)
        moments.append(load_file(checkpoints(tmp_path / str(size))[-1] / "optimizer.safetensors"))
    # The sums differ in order. Three steps are too few to amplify that: errors reach 4e-8.
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-6)


def test_last_token_only_computes_one_row_of_logits_a_window(corpus, tmp_path, monkeypatch):
    def checked(hidden, *rest):
        *gate, targets = rest
        assert hidden.shape == (6, 32)
        assert (targets >= 0).all()
        means.append(F.nll_loss(log_probs(hidden, *gate), targets).item())
        return gated_loss(hidden, *rest)

    means = []
    monkeypatch.setattr("fastweight._model.ttt_network.gated_loss", checked)
    train(corpus, tmp_path, "--steps", 30, "--last-token-only", "--precision", "fp32")
    assert losses(tmp_path) == pytest.approx(means, abs=MEAN_LOSS_ROUNDING)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16", torch.bfloat16), ("fp16", torch.float16)],
    ids=["bf16", "fp16"],
)
def test_half_precision_tracks_float64_at_the_same_weights(corpus, tmp_path, precision, dtype):
    """Two whole runs cannot be compared: training can amplify one rounding to 5% of the loss."""
    with steps_in_float64() as exact:
        train(corpus, tmp_path, "--steps", 30, "--precision", precision, *UNALTERED_GRADIENTS)
    epsilon = torch.finfo(dtype).eps
    # Over a batch, the roundings of the logits mostly cancel: a quarter of an epsilon is left.
    assert losses(tmp_path) == pytest.approx(exact.losses, rel=epsilon)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] / 3
    # The median, because a head's output is normalised, and one near zero magnifies any rounding.
    errors = {name: statistics.median(each) for name, each in exact.gradient_errors.items()}
    # Rounding leaves the worst parameter 1 to 3 epsilons off. A finer format would leave far less.
    assert epsilon / 2 < max(errors.values()) < 4 * epsilon, errors


def test_non_finite_steps_touch_nothing_and_many_stop_the_run(corpus, tmp_path, inject):
    train(corpus, tmp_path, "--steps", 100, "--stop-after", 10, "--eval-every", 10)
    before = tensors(tmp_path)
    inject(lambda *_: math.nan)
    outcome = fastweight("train", "--out", tmp_path)
    assert outcome.status == 1
    assert "Step 11 was skipped" in outcome.stderr
    assert "lower --lr" in outcome.stderr
    assert {k[1:]: v for k, v in tensors(tmp_path).items()} == {k[1:]: v for k, v in before.items()}
    facts = fastweight_json("info", tmp_path)
    assert (facts["attempted"], facts["successful"], facts["overflowed"]) == (35, 10, 25)
    assert facts["overflow_rate"] == metrics(tmp_path)[-1]["overflow_rate"] == 25 / 35
    assert losses(tmp_path)[10:] == [None] * 25


def test_a_run_that_ends_without_a_model_fails(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "score_rows", lambda _, rows, *rest: rows[:, 1:] * math.nan)
    outcome = fastweight("train", corpus, "--out", tmp_path, *TINY, "--steps", 2)
    assert outcome.status == 1
    assert "no model to keep" in outcome.stderr


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_float32_is_advised_only_to_those_without_it(corpus, tmp_path, inject, precision):
    inject(lambda *_: math.nan)
    outcome = fastweight("train", corpus, "--out", tmp_path, *TINY, "--precision", precision)
    assert outcome.status == 1
    assert ("--precision fp32" in outcome.stderr) == (precision != "fp32")


def test_out_of_memory_halves_the_micro_batch_and_repeats_the_batch(corpus, tmp_path, inject):
    options = ("--steps", 8, "--dropout", 0.1)
    train(corpus, tmp_path / "small", *options, "--micro-batch", 1)

    def greedy(hidden, targets):
        if len(hidden) > 1:  # In the backward pass, when the head already has its gradient.
            hidden.register_hook(lambda gradient: torch.empty(1 << 60, dtype=torch.uint8))

    inject(greedy)
    outcome = fastweight("train", corpus, "--out", tmp_path / "halved", *TINY, *options)
    assert outcome.stderr.count("Out of memory") == 2
    assert tensors(tmp_path / "halved") == tensors(tmp_path / "small")


def test_other_errors_are_raised(corpus, tmp_path, inject):
    inject(lambda hidden, targets: hidden @ targets)
    with pytest.raises(RuntimeError):
        train(corpus, tmp_path, "--steps", 2)


def test_early_stopping_waits_for_the_decay(corpus, tmp_path):
    options = ("--steps", 100, "--eval-every", 5, "--patience", 2, "--min-improvement", 100)
    flat = train(corpus, tmp_path / "flat", *options, "--schedule", "constant", "--warmup", 0)
    assert (flat["step"], flat["stop_reason"]) == (15, "patience")
    before = snapshot(tmp_path / "flat")
    assert fastweight_json("train", "--out", tmp_path / "flat")["stop_reason"] == "patience"
    assert snapshot(tmp_path / "flat") == before

    assert train(corpus, tmp_path / "decaying", *options)["stop_reason"] == "patience"
    rates = [line["lr"] for line in metrics(tmp_path / "decaying")]
    assert rates[-1] < max(rates) / 2


def test_clipping_by_value_is_counted(corpus, tmp_path):
    train(corpus, tmp_path, "--steps", 3, "--clip-value", 1e-4, "--clip-norm", 0)
    assert all(line["clipped"] > 0 for line in metrics(tmp_path))


def test_fine_tuning_starts_from_the_model_and_leaves_it_alone(corpus, tmp_path):
    train(corpus, tmp_path / "base", "--steps", 60)
    before = snapshot(tmp_path / "base")
    command = ("train", write_corpus(tmp_path / "new", seed=3), "--out", tmp_path / "tuned")
    command += ("--init-from", tmp_path / "base", "--steps", 5, "--window", 16)
    assert "--d-model is 64" in refusal(*command, "--d-model", 64)
    fastweight_json(*command, "--stop-after", 2)
    assert fastweight_json(*command)["step"] == 5
    assert losses(tmp_path / "tuned")[0] < losses(tmp_path / "base")[0] / 3
    assert snapshot(tmp_path / "base") == before


def test_the_seed_decides_and_the_callers_generator_is_left_alone(corpus, tmp_path):
    state = torch.get_rng_state()
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train(corpus, tmp_path / name, "--steps", 3, "--seed", seed, "--dropout", 0.1)
    assert torch.equal(torch.get_rng_state(), state)
    assert [x == y for x, y in itertools.pairwise(losses(tmp_path / n) for n in "abc")] == [
        True,
        False,
    ]
