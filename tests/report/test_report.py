import html.parser
import json
import math
import shutil

import filelock
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight._report.charts import MOST_POINTS, condense
from fastweight._report.history import History, RunFacts, read_history
from fastweight._report.loss_by_position import loss_by_position
from fastweight._report.page import render
from fastweight._storage.model_folder import load_model
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.token_cache import TokenCache
from support.commands import fastweight, fastweight_json, refusal
from support.corpora import prose, snapshot, write_files
from support.models import plain_losses
from support.tolerances import SUM_ROUNDING

MARKUP = "<script>alert(1)</script><img src=x>"
SMALL = ("--d-model", 32, "--layers", 1, "--window", 16, "--batch-size", 4, "--eval-every", 10)
VALIDATION = [
    f"{MARKUP}\x1b[2J\n{prose(seed, 40 if seed == 100 else 3)}" for seed in range(100, 106)
]
CHARTS = ["Loss by position", "Learning rate", "Gradient norm", "Speed"]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts, self.charts = [], [], [], []
        self.feed(source)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)
        if self.tags[-1:] == ["figcaption"]:
            self.charts.append(data)


def report(*arguments):
    with open(fastweight_json("report", *arguments)["out"], encoding="utf-8") as file:
        return Page(file.read())


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    files = {f"val/{index}.txt": text for index, text in enumerate(VALIDATION)}
    folder = write_files(tmp_path_factory.mktemp("corpus"), {"train.txt": prose(1, 300), **files})
    return (folder / "train.txt", "--val", folder / "val")


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    """Paused at step 15, and finished at step 40."""
    out = tmp_path_factory.mktemp("runs") / "first"
    settings = (*SMALL, "--steps", 40, "--vocab-size", 300)
    fastweight_json("train", *corpus, "--out", out, *settings, "--stop-after", 15)
    fastweight_json("train", "--out", out)
    return out


@pytest.fixture
def run(finished, tmp_path):
    return RunFolder(shutil.copytree(finished, tmp_path / "R&amp;D"))


def test_page_is_whole_and_self_contained_and_leaves_a_busy_run_alone(run):
    with filelock.FileLock(run.lock, timeout=0):
        before = snapshot(run.path)
        page = report(run.path)
        after = snapshot(run.path)
    del after[run.path / "report.html"]
    assert after == before

    assert page.charts == ["Loss", *CHARTS]
    assert page.tags.count("svg") == len(page.charts) + 1  # The wide one has a narrow twin.
    records = map(json.loads, run.metrics.read_text().splitlines())
    best = min(record.get("val_bits_per_byte", math.inf) for record in records)
    for text in (f"{best:.3f}", "40 / 40", "1 × resumed", "Paused by --stop-after", "d_model"):
        assert text in page.texts
    assert "R&amp;D" in page.texts
    assert f"{MARKUP}\\x1b[2J" in page.text
    assert not {"script", "img", "link"} & set(page.tags)
    links = [value for name, value in page.attributes if name.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
    ids = [value for name, value in page.attributes if name == "id"]
    assert len(ids) == len(set(ids))


def test_loss_by_position_matches_plain_forward_passes(finished, monkeypatch):
    monkeypatch.setattr("fastweight._report.loss_by_position._WINDOWS_WITH_RECALL", 16)
    model = load_model(finished / "best")
    tokenizer, length = model.tokenizer, 16 * model.window
    passages = [
        ids[first : first + length]
        for ids in map(tokenizer.encode, VALIDATION)
        for first in range(0, len(ids), length)
    ]
    assert len(passages) > len(VALIDATION)
    losses = [
        plain_losses(model.network, [tokenizer.start_token, *ids], spelled_by=tokenizer)
        for ids in passages
    ]
    ends, found = loss_by_position(model, TokenCache.open(finished / "data"))
    assert ends.tolist() == [4, 8, 16, 32, 64, 128, 256]
    for start, end, bits in zip([0, *map(int, ends)], map(int, ends), found, strict=False):
        nats = sum(each[start:end].sum() for each in losses)
        size = sum(len(tokenizer.token_bytes(id)) for ids in passages for id in ids[start:end])
        assert bits == pytest.approx(nats / size / math.log(2), rel=SUM_ROUNDING)


def test_it_shows_what_the_model_owes_to_its_corpus(finished, tmp_path):
    page = report(finished, "--out", tmp_path / "page.html")
    assert "recall corpus" in page.text
    assert "validation, recalling only the document" in page.text
    assert "It can quote its corpus." in page.text


def write_lines(path, records, tail=""):
    path.write_text("".join(json.dumps(record) + "\n" for record in records) + tail)


def test_killed_run_without_a_model(run):
    shutil.rmtree(run.best)
    records = [
        {"step": step, "loss": None if step == 3 else 5.0, "lr": 0.1, "skipped": step == 3}
        for step in range(1, 7)
    ]
    write_lines(run.metrics, records, tail='{"step": 7, "lo')
    events = [("start", 0), ("speed", 2), ("speed", 5), ("start", 2), ("speed", 4)]
    write_lines(
        run.events,
        [
            {"event": name, "step": step, "time": 1e9, "seconds": step, "tokens_per_second": index}
            for index, (name, step) in enumerate(events)
        ],
        tail='{"event": "st',
    )
    history = read_history(run)
    assert history.speed["tokens_per_second"].tolist() == [1, 4]
    assert [(each.first_step, each.last_step) for each in history.attempts] == [(0, 5), (2, 6)]
    page = report(run.path)
    assert page.charts == ["Loss", "Learning rate", "Speed"]
    assert {"6 / 40", "1 skipped", "Killed", "Running, or killed"} <= set(page.texts)
    assert "no model until its first evaluation" in page.text
    assert "not finite: 3." in page.text


@pytest.mark.parametrize(
    "number", [float("nan"), float("inf"), 10**400, 1e308, -3e38, 1e18], ids=range(6)
)
def test_no_number_in_the_logs_breaks_the_page(run, number):
    shutil.rmtree(run.best)
    metrics = dict.fromkeys(
        ("step", "loss", "lr", "tokens", "val_loss", "val_bits_per_byte"), number
    )
    write_lines(run.metrics, [{"step": 1, "loss": 5.0}, metrics, metrics | {"step": 3}])
    event = dict.fromkeys(("time", "seconds", "tokens_per_second"), number)
    write_lines(run.events, [event | {"event": name, "step": 1} for name in ("start", "speed")])
    assert "Loss" in report(run.path).charts


def test_damaged_model_is_named_and_the_curves_are_still_drawn(run):
    (run.best / "model.safetensors").write_bytes(b"broken")
    outcome = fastweight("report", run.path)
    assert outcome.status == 0
    assert "model.safetensors" in outcome.stderr
    assert "Loss" in Page((run.path / "report.html").read_text(encoding="utf-8")).charts


def test_run_that_is_only_prepared(corpus, tmp_path):
    fastweight_json("prepare", *corpus, "--out", tmp_path / "run")
    page = report(tmp_path / "run")
    assert "Training has not begun" in page.texts
    assert not page.charts


def test_comparison_across_tokenizers_and_architectures(corpus, run, tmp_path):
    other = tmp_path / "other"
    settings = (*SMALL, "--steps", 10, "--vocab-size", 270, "--arch", "axiom")
    fastweight_json("train", *corpus, "--out", other, *settings)
    page = report(run.path, other, "--out", tmp_path / "both.html")
    assert page.charts == ["Validation loss by time", "Validation loss", "Training loss", *CHARTS]
    assert "nats" not in page.text
    assert "vocab_size 300 270" in page.text.partition("Settings in common")[0]
    assert "left out" not in page.text
    assert "different validation text" not in page.text

    fastweight_json("prepare", corpus[0], "--out", tmp_path / "split")
    assert "different validation text" in report(run.path, tmp_path / "split").text


def test_a_million_steps_make_a_small_page():
    steps = np.arange(1.0, 1_000_001)
    names = ("loss", "lr", "grad_norm", "tokens", "val_loss", "val_bits_per_byte")
    noise = np.random.default_rng(0).random(len(steps))
    metrics = {"step": steps, "skipped": steps % 2, **dict.fromkeys(names, noise)}
    speed = dict.fromkeys(("step", "seconds", "tokens_per_second"), steps[::100])
    source = render([RunFacts("long", None, {}, History(metrics, speed, []))])
    assert "500,000 skipped" in source
    assert len(source) < 600_000


@given(st.integers(1, 5000), st.data())
def test_condensing_keeps_every_spike(length, data):
    x, y = np.arange(float(length)), np.ones(length)
    y[data.draw(st.integers(0, length - 1))] = 9
    places, means, lows, highs = condense(x, y)
    assert len(places) <= MOST_POINTS
    assert highs.max() == 9
    assert ((lows <= means) & (means <= highs)).all()


def test_bad_input_is_refused(run, tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><p>My own page.")
    before = snapshot(tmp_path)
    assert "not a run folder" in refusal("report", run.path, run.best)
    for out, cause in (
        (run.metrics, ".html file"),
        (tmp_path, ".html file"),
        (tmp_path / "absent" / "page.html", "no folder"),
        (tmp_path / "index.html", "another name"),
    ):
        assert cause in refusal("report", run.path, "--out", out)
    assert "RUNS" in refusal("report").upper()
    assert snapshot(tmp_path) == before


def test_tensorboard_shows_each_step_once_across_resumes(corpus, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = RunFolder(tmp_path / "run")
    settings = (*SMALL, "--steps", 30, "--checkpoint-every", 10, "--tensorboard")
    fastweight_json("train", *corpus, "--out", run.path, *settings, "--stop-after", 15)
    # Without its newest checkpoint, the run takes steps 11 to 15 again, as it would after a kill.
    shutil.rmtree(max(run.checkpoints.glob("step-*")))
    fastweight_json("train", "--out", run.path, "--stop-after", 23)
    fastweight_json("train", "--out", run.path)

    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    records = [json.loads(line) for line in run.metrics.read_text().splitlines()]
    for name in ("loss", "lr", "grad_norm"):
        assert [each.step for each in board.Scalars(name)] == list(range(1, 31))
        values = [each.value for each in board.Scalars(name)]
        assert values == pytest.approx([record[name] for record in records])
    assert [each.step for each in board.Scalars("val_loss")] == [10, 20, 23, 30]
    assert board.Scalars("tokens_per_second")[-1].step == 30
