"""`score --log` and `--jsonl`."""

import json
import math
import queue
import random
import subprocess
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastweight as api
from fastweight._inference.scoring.log_lines import variable_bytes
from support import models
from support.commands import fastweight, fastweight_json, refusal, warm_command
from support.tolerances import TOKEN_ROUNDING

INCIDENT = "Dec 29 04:00:01 node7 FATAL disk controller wedged"
LAST_BURST = "Dec 28 23:59:59 node2 INFO rotating journal quickly"


def normal(count, seed=0):
    rng, events = random.Random(seed), ("accepted job {}", "job {} finished", "cache hit 0x{:x}")
    return [
        f"Dec 28 {rng.randrange(24):02}:{rng.randrange(60):02}:00 node{rng.randrange(9)} INFO "
        + rng.choice(events).format(rng.randrange(10**5))
        for _ in range(count)
    ]


def joined(lines):
    return "".join(f"{line}\n" for line in lines)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "normal.log").write_text(joined([*normal(600), *[LAST_BURST] * 5]))
    return api.train(folder / "normal.log", folder / "run", steps=100, d_model=32, layers=1).run


@pytest.fixture(scope="module")
def model(run):
    return api.load(run)


def surprises(model, lines, log=True):
    return [line.bits_per_byte for line in model.score(text=joined(lines), log=log)]


def test_an_incident_stays_surprising_however_often_it_comes(model):
    lines = [*normal(20, 1), *[INCIDENT] * 9]
    found, plain = surprises(model, lines), surprises(model, lines, log=False)
    assert found[20:] == pytest.approx([found[20]] * 9, abs=TOKEN_ROUNDING)
    assert found[20] > 5 * max(found[:20])
    assert plain[-1] < plain[20] / 3


def test_new_ids_and_a_new_month_are_no_incident(model):
    odd = "Jan 1 77:77:77 zq9-xkcd.example:443 INFO accepted job f3a9c0de-77b1-4e0f"
    ids, incident = surprises(model, [odd, INCIDENT])
    assert ids < incident / 2
    assert surprises(model, [odd], log=False)[0] > incident / 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"ts":"2026-12-29T04:00Z","msg":"disk full","n":3}', '{"ts":"","msg":"disk full","n":}'),
        ("[Sun Dec 04 04:47:44 2005] user=root uid=0", "[  ] user=root uid="),
        ("Tuesday, 04 May it be 0x1f [29/Dec/2026", " May it be  ["),
        ("mac FF:F2:9F:AB:CD up", "mac  up"),
        ("java.lang.Error:in_worker3 /bin/sh/x2", "java.lang.Error: /bin/sh/"),
        ("节点7已经宕机", "节点已经宕机"),
    ],
)
def test_what_counts_as_a_word(line, words):
    pairs = zip(line.encode(), variable_bytes(line.encode()), strict=True)
    assert bytes(byte for byte, is_variable in pairs if not is_variable).decode() == words


def test_a_lines_bits_are_those_of_its_words_and_its_break():
    model, tokenizer = models.random_model(), models.tokenizer()
    pieces = ["\n    the ", "4x2", " lamp"]
    first, number, last = map(tokenizer.encode, pieces)
    log_probs = models.plain_logits(model._network, first + number + last).log_softmax(-1)
    losses = [-log_probs[at, id] for at, id in enumerate((first + number + last)[1:])]
    breaks = [id for id, token in enumerate(models.vocabulary_of(tokenizer)) if token[:1] == b"\n"]
    nats = sum(losses[: len(first) - 1] + losses[-len(last) :]) - log_probs[-1, breaks].logsumexp(0)
    opener = len(tokenizer.token_bytes(first[0]))
    (line,) = model.score(text="".join(pieces)[1:], log=True)
    assert (line.text, line.bytes) == ("    the 4x2 lamp", len("\n    the  lamp\n") - opener)
    assert line.bits == pytest.approx(float(nats) / math.log(2), abs=10 * TOKEN_ROUNDING)


LINES = st.text("ab1 é\t\r", max_size=12) | st.sampled_from([INCIDENT, "word " * 1700])


@settings(max_examples=15)
@given(st.lists(LINES, min_size=1, max_size=5))
def test_a_line_scores_the_same_among_any_others(model, lines):
    found = list(model.score(text=joined(lines), log=True))
    assert [(x.number, x.text) for x in found] == [(n, x[:4096]) for n, x in enumerate(lines, 1)]
    alone = [surprises(model, [line])[0] for line in lines]
    assert [line.bits_per_byte for line in found] == pytest.approx(alone, abs=TOKEN_ROUNDING)


def test_the_lines_that_were_held_out_are_normal_but_not_to_their_own_file(run, model):
    (known,) = surprises(model, [LAST_BURST])
    *_, in_own_file = model.score(run.parent / "normal.log", log=True)
    assert known < in_own_file.bits_per_byte / 2


def test_the_gate_is_calibrated_in_the_same_mode(run, model, tmp_path):
    assert model.calibrate(50, log=True) < model.calibrate(50) / 2
    (tmp_path / "new.log").write_text(joined([*normal(5, 2), INCIDENT, INCIDENT]))
    outcome = fastweight(
        "score", run, tmp_path / "new.log", "--log", "--jsonl", "--fail-above", "p80"
    )
    assert outcome.status == 3
    assert [json.loads(x)["above"] for x in outcome.stdout.splitlines()][-2:] == [True, True]
    assert f"is {model.calibrate(80, log=True):.2f} bits per byte" in outcome.stderr


@pytest.mark.parametrize("mode", [(), ("--log",)])
def test_jsonl_has_the_lines_of_json(run, mode, tmp_path):
    (tmp_path / "new.log").write_text(joined([*normal(5, 2), "", "\x1b[31m"]))
    command = ("score", run, tmp_path / "new.log", *mode)
    lines = list(map(json.loads, fastweight(*command, "--jsonl").stdout.splitlines()))
    assert len(lines) == 7
    assert lines == fastweight_json(*command, "--all", "--html", tmp_path / "map.html")["lines"]


def test_each_line_of_a_pipe_is_answered_before_the_next_is_written(run):
    command = warm_command("score", run, "-", "--log", "--jsonl")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes) as process:
        answers = queue.Queue()
        threading.Thread(target=lambda: [*map(answers.put, process.stdout)], daemon=True).start()
        try:
            for line in (INCIDENT, "", "ends in a space "):
                print(line, file=process.stdin, flush=True)
                assert json.loads(answers.get(timeout=120))["text"] == line
        finally:
            process.stdin.close()
        assert process.wait(120) == 0


@pytest.mark.parametrize("flags", ["--log --adapt", "--jsonl --json", "--jsonl --top 3"])
def test_flags_that_clash(run, flags):
    message = refusal("score", run, run.parent / "normal.log", *flags.split())
    assert flags.split()[1] in message
