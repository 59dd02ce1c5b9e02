"""What `score --log` makes of new lines: their surprise, rankings, alerts and `--normal`."""

import contextlib
import json
import math
import queue
import signal
import subprocess
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastweight as api
from fastweight._api.sources import Sources
from fastweight._logs import alerts
from support import models
from support.commands import fastweight, fastweight_json, refusal, warm_command
from support.logs import PEOPLE, alarms, joined, lines_of, said, scored, shop, write
from support.tolerances import TOKEN_ROUNDING

ORDINARY = lines_of(shop, 10, seed=1)
INCIDENT = said("FATAL disk 7: controller wedged")


@pytest.fixture(scope="module")
def model(run):
    return api.load(run)


def surprises(model, lines):
    return [line.bits_per_byte for line in model.score(text=joined(lines), log=True)]


def test_only_new_kinds_are_above_the_calibrated_limit(model):
    limit = model.calibrate(99, log=True)
    found = surprises(model, [*ORDINARY, said("INFO journal: rotated"), "", "!", INCIDENT])
    assert [each > limit for each in found] == [False] * 12 + [True] * 2


def test_ids_and_times_do_not_move_the_surprise(model):
    other = "1999-12-31T23:59:59.999Z FATAL disk f3a9c0de-77b1: controller wedged"
    assert surprises(model, [other]) == surprises(model, [INCIDENT])


def test_the_model_ranks_the_stranger_kind_higher(model):
    mild, strange = surprises(model, [said("INFO orders: dropped 3 entries"), INCIDENT])
    assert 0 < mild < strange


def test_a_lines_bits_are_those_of_its_new_words():
    model, tokenizer = models.random_model(), models.tokenizer()
    ids = tokenizer.encode("\nthe 0 lamp")
    log_probs = models.plain_logits(model._network, ids).log_softmax(-1)
    by_byte = [0.0] * len(tokenizer.token_bytes(ids[0]))
    for at, id in enumerate(ids[1:]):
        size = len(tokenizer.token_bytes(id))
        by_byte += [-float(log_probs[at, id]) / math.log(2) / size] * size
    (line,) = model.score(text="  the 4x2   lamp", log=True)
    assert (line.text, line.bytes) == ("  the 4x2   lamp", len("thelamp"))
    assert line.bits == pytest.approx(sum(by_byte[1:4] + by_byte[-4:]), abs=10 * TOKEN_ROUNDING)


@settings(max_examples=15)
@given(st.lists(st.sampled_from([*ORDINARY, INCIDENT, "Killed", "é" * 5000]), min_size=1))
def test_a_line_scores_the_same_among_any_others(model, lines):
    alone = [surprises(model, [line])[0] for line in lines]
    assert surprises(model, lines) == pytest.approx(alone, abs=TOKEN_ROUNDING)


def test_a_ranking_has_each_kind_once_and_the_rarest_normal_one_first(run, tmp_path):
    lines = [ORDINARY[0]] * 3 + [INCIDENT] * 9 + [said("INFO journal: rotated")]
    path = write(tmp_path / "new.log", lines)
    ranked = fastweight_json("score", run, path, "--log")["lines"]
    assert [(line["number"], line["count"]) for line in ranked] == [(4, 9), (13, 1), (1, 3)]
    shown = fastweight("score", run, path, "--log", "--html", tmp_path / "map.html").stdout
    assert f"{INCIDENT}  (9 times)" in shown
    assert shown.endswith("13 lines in 1 document; 9 new, of 1 kind\n")
    assert '">wedged</span>' in (tmp_path / "map.html").read_text()


def test_a_number_as_the_limit_passes_the_milder_news(run, tmp_path):
    path = write(tmp_path / "new.log", [said("INFO orders: dropped 3 entries"), INCIDENT])
    limit = sum(line["bits_per_byte"] for line in scored(run, path)) / 2
    outcome = fastweight("score", run, path, "--alerts", "--jsonl", "--fail-above", limit)
    assert (outcome.status, json.loads(outcome.stdout)["text"]) == (3, INCIDENT)


@pytest.mark.parametrize("mode", [(), ("--log",)])
def test_jsonl_has_the_lines_of_json(run, mode, tmp_path):
    command = ("score", run, write(tmp_path / "new.log", [*ORDINARY, "", "\x1b]"]), *mode)
    lines = list(map(json.loads, fastweight(*command, "--jsonl").stdout.splitlines()))
    assert len(lines) == 12
    assert lines == fastweight_json(*command, "--all", "--html", tmp_path / "map.html")["lines"]


@contextlib.contextmanager
def following(run, *flags):
    """Gives the process, and a function that sends a line and waits for the next object."""
    command = warm_command("score", run, "-", "--log", "--jsonl", *flags)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes) as process:
        answers = queue.Queue()
        threading.Thread(target=lambda: [*map(answers.put, process.stdout)], daemon=True).start()

        def send(*lines):
            process.stdin.write(joined(lines))
            process.stdin.flush()
            return json.loads(answers.get(timeout=120))

        try:
            yield process, send
        finally:
            process.stdin.close()
            process.wait(120)


def test_a_false_alarm_is_silenced_by_appending_it(run, tmp_path):
    quiet, status = write(tmp_path / "quiet.log", []), said("INFO web: GET /shop/cart {} 3 ms")
    with following(run, "--normal", quiet) as (process, send):
        for line in ("", "ends in a space ", INCIDENT):
            assert send(line)["text"] == line
        assert send(status.format(404))["above"]
        with quiet.open("a") as file:
            file.write(f"{INCIDENT}\n{status.format(404)}")
        assert not send(INCIDENT.replace("7:", "8:"))["above"]
        assert [send(status.format(code))["above"] for code in (404, 500)] == [False, True]
        quiet.unlink()
        assert not send(INCIDENT)["above"]
        write(quiet, ORDINARY)
        assert send(INCIDENT)["above"]
    assert process.returncode == 0


def test_alerts_can_be_pasted_into_several_normal_files(run, tmp_path):
    path = write(tmp_path / "new 1.log", [INCIDENT, "Killed", "Killed", "FATAL"])
    first, _, third, count = fastweight("score", run, path, "--alerts").stdout.splitlines()
    assert count.split() == ["+1", *f"{path}:3".split(), "Killed"]
    (tmp_path / "folder").mkdir()
    write(tmp_path / "folder" / "a.txt", [count])
    normal = ("--normal", write(tmp_path / "b", [first]), "--normal", tmp_path / "folder")
    assert fastweight("score", run, path, "--alerts", *normal).stdout == f"{third}\n"


def test_an_alert_hides_secrets_and_can_be_pasted_as_json(run, tmp_path):
    path = write(tmp_path / "new.log", [said("ERROR db: lost postgres://shop:swordfish@db/x")])
    printed = fastweight("score", run, path, "--alerts", "--jsonl").stdout
    assert "postgres://shop:***@db" in printed
    assert "swordfish" not in printed
    assert alarms(run, path, "--normal", write(tmp_path / "ok.log", [printed])) == []


def test_a_kind_with_names_stays_one_kind_until_three_of_them_silence_it(run, tmp_path):
    lines = [said(f"WARN http: retrying the upload for {x} in photos") for x in PEOPLE]
    path, quiet = write(tmp_path / "new.log", [*lines, lines[1]]), tmp_path / "ok.log"
    shown = fastweight("score", run, path, "--alerts", "--normal", write(quiet, lines[:1])).stdout
    assert [row.partition("  2027")[2] for row in shown.splitlines()] == [
        lines[1][4:],
        lines[-1][4:],
    ]
    assert alarms(run, path, "--normal", write(quiet, lines[:3])) == []


def test_a_log_that_was_just_rotated_passes(run, tmp_path):
    assert alarms(run, write(tmp_path / "new.log", [])) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_alert_comes_at_once_and_its_count_when_the_watch_is_stopped(run, ending):
    with following(run, "--alerts") as (process, send):
        assert send(*ORDINARY, INCIDENT)["count"] == 1
        assert send(INCIDENT, INCIDENT, "Killed")["text"] == "Killed"
        process.send_signal(ending)
        assert send()["count"] == 3
    assert process.returncode == 128 + ending


def test_counts_come_while_the_log_is_silent_and_ever_more_seldom(model, monkeypatch):
    monkeypatch.setattr(alerts, "FIRST_WAIT_SECONDS", 0.05)
    lines = list(model._watch(Sources((), joined([INCIDENT] * 4), {}), False))
    told = queue.Queue()
    counts = alerts.Alerts(lambda line, more: told.put((more, time.monotonic())))
    with counts.counting():
        found = []
        for line in lines[:4]:
            counts.add(line)
            found.append(told.get(timeout=60))
    assert told.empty()
    assert [more for more, _ in found] == [1, 1, 1, 1]
    assert found[3][1] - found[2][1] >= 0.2


def test_a_model_without_its_run(run, tmp_path):
    path = write(tmp_path / "new.log", [*ORDINARY, INCIDENT])
    bare, whole = tmp_path / "bare", tmp_path / "whole"
    fastweight_json("export", run, "--format", "fastweight", "--out", whole, "--with-corpus")
    assert alarms(whole, path) == [11]
    fastweight_json("export", run, "--format", "fastweight", "--out", bare)
    assert "no normal lines" in refusal("score", bare, path, "--log", "--fail-above", "p99")
    assert "every kind is new" in fastweight("score", bare, path, "--log").stderr
    assert alarms(bare, path, "--normal", run.parent / "shop.log") == [11]


@pytest.mark.parametrize(
    "flags",
    [
        "--log --adapt",
        "--jsonl --json",
        "--jsonl --top 3",
        "--alerts --all",
        "--normal missing.log",
    ],
)
def test_flags_that_are_refused(run, flags):
    assert flags.split()[1] in refusal("score", run, run.parent / "shop.log", *flags.split())
