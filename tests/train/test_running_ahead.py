"""The loop beside a GPU: steps read late, batches made early, saves in the background."""

import contextlib
import math
import threading
from unittest import mock

import pytest
import torch

import fastweight as api
from fastweight._errors import FastweightError
from fastweight._recall.windows import WindowRecall
from fastweight._train import loop, training_state, validation
from fastweight._train.train_step import TrainStep
from support.faults import in_each_pass
from support.runs import assert_same_run, checkpoints, metrics, tensors, write_corpus
from support.tolerances import MEAN_LOSS_ROUNDING

TINY = {"d_model": 32, "layers": 1, "window": 16, "batch_size": 6, "vocab_size": 280}
TINY |= {"precision": "fp32", "micro_batch": 4}


@pytest.fixture
def run_ahead(monkeypatch):
    return lambda: monkeypatch.setattr(loop, "runs_ahead", lambda device: True)


@contextlib.contextmanager
def spoiling(steps):
    """Makes the gradient of these steps infinite."""
    take_step, current = TrainStep.__call__, []

    def noting(train_step, share):
        current[:] = [train_step.state.counters.step + 1]
        return take_step(train_step, share)

    with (
        mock.patch.object(TrainStep, "__call__", noting),
        in_each_pass(lambda *_: math.inf if current[0] in steps else 1),
    ):
        yield


@spoiling({2, 7, 8, 10})
@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.1, "clip_value": 0.01},
        {"optimizer": "adamw"},
        {"loss_scaling": "dynamic"},
    ],
    ids=str,
)
def test_it_gives_the_same_bytes_with_skips_saves_and_a_pause(
    corpus, tmp_path, run_ahead, settings
):
    settings = TINY | {"epochs": 1.1, "eval_every": 9, "checkpoint_every": 5} | settings
    api.train(corpus, tmp_path / "plain", **settings)
    run_ahead()
    seen = []
    for stop_after in (12, None):
        api.train(
            corpus, tmp_path / "ahead", stop_after=stop_after, callbacks=[seen.append], **settings
        )
    assert_same_run(tmp_path / "ahead", tmp_path / "plain")
    assert [line["step"] for line in seen] == list(range(1, len(metrics(tmp_path / "plain")) + 1))
    assert [line["step"] for line in seen if line["skipped"]] == [2, 7, 8, 10]


def test_it_stops_at_the_same_step_when_nothing_is_finite(corpus, tmp_path, run_ahead):
    run_ahead()
    api.train(corpus, tmp_path, steps=100, stop_after=10, eval_every=10, **TINY)
    before = tensors(tmp_path)
    with spoiling(range(11, 100)), pytest.raises(FastweightError, match="up to step 35"):
        api.train(out=tmp_path, eval_every=100)
    assert list(tensors(tmp_path).values()) == list(before.values())


def test_a_step_is_queued_before_the_last_is_read_and_lookups_are_not_in_its_way(
    corpus, tmp_path, monkeypatch, run_ahead
):
    run_ahead()
    take_step, look_up, events, threads = TrainStep.__call__, WindowRecall.evidence, [], []

    def noting_thread(*arguments):
        threads.append(threading.current_thread())
        return look_up(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", lambda *x: events.append("queue") or take_step(*x))
    monkeypatch.setattr(WindowRecall, "evidence", noting_thread)
    callbacks = [lambda line: events.append(line["step"])]
    api.train(corpus, tmp_path, steps=4, checkpoint_every=9, callbacks=callbacks, **TINY)
    assert events == ["queue", "queue", 1, "queue", 2, "queue", 3, 4]
    assert threading.main_thread() not in threads
    assert len(threads) == 4 * 2 + 1  # Every guess at the next micro-batch was right.


def test_training_goes_on_during_a_save_and_leaves_its_snapshot_alone(
    corpus, tmp_path, monkeypatch, run_ahead
):
    settings = TINY | {"steps": 8, "checkpoint_every": 4, "eval_every": 8}
    api.train(corpus, tmp_path / "plain", **settings)
    run_ahead()
    write, has_gone_on = training_state.write_tensors, threading.Event()

    def write_late(path, stream):
        assert "00000004" not in str(path) or has_gone_on.wait(60)
        write(path, stream)

    monkeypatch.setattr(training_state, "write_tensors", write_late)
    callbacks = [lambda line: line["step"] == 7 and has_gone_on.set()]
    api.train(corpus, tmp_path / "ahead", callbacks=callbacks, **settings)
    for name in ("model.safetensors", "optimizer.safetensors"):
        found, expected = (checkpoints(tmp_path / run)[1] / name for run in ("ahead", "plain"))
        assert found.read_bytes() == expected.read_bytes()


def test_a_save_that_fails_in_the_background_ends_the_run(corpus, tmp_path, monkeypatch, run_ahead):
    run_ahead()
    write = training_state.write_tensors

    def fail_later(path, stream):
        if "00000000" not in str(path):
            raise FastweightError("The disk is full.")
        write(path, stream)

    monkeypatch.setattr(training_state, "write_tensors", fail_later)
    with pytest.raises(FastweightError, match="disk is full"):
        api.train(corpus, tmp_path, steps=10**6, checkpoint_every=50, eval_every=10**6, **TINY)
    assert len(metrics(tmp_path)) < 100
    assert [each.name for each in (tmp_path / "checkpoints").iterdir()] == ["step-00000000"]


def test_validation_in_rows_finds_what_eval_does(corpus, tmp_path, monkeypatch, run_ahead):
    run_ahead()
    monkeypatch.setattr(validation, "_SHORTEST_SPAN", 40)
    score_rows, shapes = validation.score_rows, []

    def noting(network, rows, *rest):
        shapes.append(rows.shape)
        return score_rows(network, rows, *rest)

    monkeypatch.setattr(validation, "score_rows", noting)
    settings = TINY | {"layers": 2, "mixer": "delta,attention", "recall": "document"}
    val = write_corpus(tmp_path / "val", seed=1)
    result = api.train(corpus, tmp_path / "run", steps=10, val=val, **settings)
    assert shapes[0][0] > 10
    expected = api.load(result.run).evaluate(val).loss
    assert result.best_loss == pytest.approx(expected, abs=MEAN_LOSS_ROUNDING)


@pytest.fixture
def compile_with(monkeypatch):
    """Inductor would take a minute. Its options are still checked by name."""
    real = torch.compile

    def use(backend):
        def compile(function, options, **settings):
            real(function, options=options)
            return real(function, backend=backend, fullgraph=True, **settings)

        monkeypatch.setattr(torch, "compile", compile)

    yield use
    torch.compiler.reset()


def test_blocks_are_compiled_once_and_resume_exactly(corpus, tmp_path, compile_with, caplog):
    graphs, settings = [], TINY | {"layers": 3, "micro_batch": 3, "steps": 6, "eval_every": 2}
    compile_with(lambda graph, inputs: graphs.append(graph) or graph)
    api.train(corpus, tmp_path / "whole", compile="on", dropout=0, **settings)
    assert len(graphs) == 2  # The first block has no stream, and validation is left alone.
    api.train(corpus, tmp_path / "paused", compile="on", dropout=0, stop_after=3, **settings)
    api.train(out=tmp_path / "paused")
    assert_same_run(tmp_path / "paused", tmp_path / "whole")
    assert "without compiling" not in caplog.text


def test_the_graph_with_dropout_is_tried_out_too(corpus, tmp_path, compile_with, caplog):
    def refuse_random_numbers(graph, inputs):
        assert "rand" not in graph.code, "no generator"
        return graph

    compile_with(refuse_random_numbers)
    assert api.train(corpus, tmp_path, steps=1, compile="on", dropout=0.1, **TINY).step == 1
    assert "a compiled one failed" in caplog.text


def test_a_compiler_that_is_wrong_is_dropped_with_a_warning(corpus, tmp_path, compile_with, caplog):
    api.train(corpus, tmp_path / "plain", steps=2, **TINY)
    compile_with(lambda graph, _: lambda *inputs: [-each for each in graph(*inputs)])
    api.train(corpus, tmp_path / "wrong", steps=2, compile="on", **TINY)
    assert "a compiled one is off by" in caplog.text
    assert_same_run(tmp_path / "wrong", tmp_path / "plain")
