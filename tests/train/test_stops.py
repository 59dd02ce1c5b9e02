"""What a stop costs: signals, closed terminals, and evaluations that outlast the process."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

import fastweight as api
from fastweight import _save_schedule
from fastweight._train import loop, validation
from fastweight._train.validation import Validation
from support.commands import COMMAND, fastweight, fastweight_json
from support.runs import TINY, assert_same_run, metrics, wait_for_steps, write_corpus


class Killed(BaseException):
    pass


@pytest.fixture
def command(corpus, tmp_path, monkeypatch):
    """Its evaluations take several rounds."""
    monkeypatch.setattr(validation, "_ROUND_TOKENS", 1)
    monkeypatch.setattr(validation, "_SHORTEST_SPAN", 200)
    val = write_corpus(tmp_path / "val", 10, seed=1)
    return ("train", corpus, *TINY, "--val", val, "--steps", 6, "--eval-every", 3, "--out")


@contextlib.contextmanager
def at_round(number, act):
    rounds, score_round = [], Validation.score_round

    def counted(*arguments):
        rounds.append(None)
        if len(rounds) == number:
            act()
        return score_round(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Validation, "score_round", counted)
        yield


def die():
    raise Killed


@pytest.mark.parametrize(("flags", "step"), [(("--stop-after", 2), 2), (("--eval-every", 99), 6)])
def test_a_stop_saves_before_it_evaluates(command, tmp_path, flags, step):
    command = command[:-3] + command[-1:] if "--eval-every" in flags else command
    with at_round(1, die), pytest.raises(Killed):
        fastweight(*command, tmp_path / "run", *flags)
    assert fastweight_json("info", tmp_path / "run")["step"] == step
    for name in ("run", "straight"):
        fastweight_json(*command, tmp_path / name, *flags)
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_a_long_evaluation_is_preceded_by_a_save(command, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_TO_EVALUATE", 0)
    with at_round(1, die), pytest.raises(Killed):
        fastweight(*command, tmp_path / "run", "--checkpoint-every", 99)
    assert fastweight_json("info", tmp_path / "run")["step"] == 3


def test_a_signal_leaves_a_long_evaluation_to_the_next_start(command, tmp_path, monkeypatch):
    fastweight_json(*command, tmp_path / "straight")
    monkeypatch.setattr(loop, "SECONDS_TO_EVALUATE", 0)
    steps = []
    for _ in range(20):
        with at_round(2, lambda: signal.raise_signal(signal.SIGTERM)):
            outcome = fastweight(*command, tmp_path / "run", "--json")
        steps.append(json.loads(outcome.stdout)["step"])
        if outcome.status != 128 + signal.SIGTERM:
            break
    assert outcome.status == 0
    assert steps.count(3) >= 2
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_lives_shorter_than_an_evaluation_still_finish_it(command, tmp_path, monkeypatch):
    fastweight_json(*command, tmp_path / "straight")
    monkeypatch.setattr(_save_schedule.SaveSchedule, "is_due", lambda self: True)
    with at_round(2, die), pytest.raises(Killed):
        fastweight(*command, tmp_path / "run")
    lines, lives = [], 1
    for lives in range(2, 30):  # noqa: B007
        with at_round(2, die), contextlib.suppress(Killed):
            api.train(out=tmp_path / "run", callbacks=[lines.append])
            break
    assert 6 < lives < 29
    assert lines == metrics(tmp_path / "straight")[2:]
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_any_number_of_steps_can_follow_an_unfinished_evaluation(command, tmp_path):
    fastweight_json(*command, tmp_path / "run")
    with at_round(1, die), pytest.raises(Killed):
        fastweight("train", "--out", tmp_path / "run", "--steps", 7)
    assert fastweight_json("train", "--out", tmp_path / "run", "--steps", 10)["step"] == 10
    assert [line["step"] for line in metrics(tmp_path / "run") if "val_loss" in line] == [
        3,
        6,
        7,
        9,
        10,
    ]


@pytest.mark.parametrize("is_ignored", [False, True], ids=["hang-up", "nohup"])
def test_a_closed_terminal_stops_and_saves_or_goes_unnoticed(corpus, tmp_path, is_ignored):
    fcntl, pty, termios = map(pytest.importorskip, ("fcntl", "pty", "termios"))
    ours, theirs = pty.openpty()

    def take_the_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN if is_ignored else signal.SIG_DFL)

    flags = (corpus, "--out", tmp_path, *TINY, "--steps", 150 if is_ignored else 10**6, "--json")
    with subprocess.Popen(
        [*COMMAND, "train", *map(str, flags)],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=take_the_terminal,
    ) as process:
        os.close(theirs)
        try:
            wait_for_steps(tmp_path, 2, process)
        finally:
            os.close(ours)
    expected = (0, "steps") if is_ignored else (128 + signal.SIGHUP, "SIGHUP")
    facts = fastweight_json("info", tmp_path)
    assert (process.returncode, facts["stop_reason"]) == expected
    assert facts["step"] == metrics(tmp_path)[-1]["step"]
