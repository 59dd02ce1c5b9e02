import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import support.runs
from fastweight._order.windows import Windows
from fastweight._plan.hardware import Hardware
from fastweight._tokens.token_cache import TokenCache
from support.commands import (
    COMMAND,
    fastweight,
    fastweight_json,
    fastweight_process,
    refusal,
    warm_command,
)
from support.runs import (
    TINY,
    assert_same_run,
    checkpoints,
    metrics,
    snapshot,
    wait_for_steps,
    write_corpus,
)
from support.warm import warm_python

RECIPE = (*TINY, "--dropout", 0.2, "--eval-every", 10, "--checkpoint-every", 10)


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    fastweight_json("train", corpus, "--out", run, *RECIPE, "--steps", 40)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


@pytest.mark.parametrize(
    "options",
    [
        ("--steps", 45),
        ("--epochs", 2.5, "--optimizer", "adamw", "--schedule", "cosine", "--micro-batch", 4),
        ("--steps", 45, "--precision", "fp16", "--loss-scale", 2**24, "--last-token-only"),
    ],
)
def test_pauses_leave_no_trace(corpus, tmp_path, options):
    straight = fastweight_json("train", corpus, "--out", tmp_path / "a", *RECIPE, *options)
    assert metrics(tmp_path / "a")[-1]["epoch"] >= 1
    first = fastweight_json(
        "train", corpus, "--out", tmp_path / "b", *RECIPE, *options, "--stop-after", 3
    )
    assert (first["step"], first["best_step"], first["stop_reason"]) == (3, 3, "stop_after")
    for step in (10, 23, 23, 24):
        assert (
            fastweight_json("train", "--out", tmp_path / "b", "--stop-after", step)["step"] == step
        )
        assert "val_loss" in metrics(tmp_path / "b")[-1]
    resumed = fastweight_json("train", corpus, "--out", tmp_path / "b", *RECIPE, *options)
    assert_same_run(tmp_path / "b", tmp_path / "a")
    for key in ("step", "best_step", "best_loss", "stop_reason"):
        assert resumed[key] == straight[key]


@pytest.mark.parametrize(
    "options",
    [
        ("--steps", 400, "--schedule", "constant", "--patience", 2, "--min-improvement", 1),
        ("--steps", 14, "--precision", "fp16", "--loss-scale", 2**24),
    ],
    ids=["stops early", "fp16 overflows"],
)
def test_sigkill_at_every_file_operation(corpus, tmp_path, options):
    often = ("--eval-every", 4, "--checkpoint-every", 3, "--keep-checkpoints", 1, "--warmup", 2)
    command = ["train", corpus, *TINY, "--dropout", 0.2, *often, *options, "--json", "--out"]
    assert fastweight(*command, tmp_path / "straight").status == 0
    killer = Path(support.runs.__file__).with_name("kill_everywhere.py")
    done = subprocess.run(
        [warm_python(), killer, *map(str, command), tmp_path / "killed"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.splitlines()[-1]) > 35
    assert "damaged" not in done.stderr
    assert_same_run(tmp_path / "killed", tmp_path / "straight")
    last = metrics(tmp_path / "killed")[-1]
    assert 0 < last["overflowed"] < 14 if "fp16" in options else last["step"] < 400


def test_signals_save_and_a_second_trainer_is_refused(corpus, tmp_path):
    run, step = tmp_path / "run", 0
    settings = ["train", corpus, *TINY, "--dropout", 0.2, "--steps", 10**6, "--json", "--out"]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        with subprocess.Popen(warm_command(*settings, run), stdout=subprocess.PIPE) as process:
            try:
                wait_for_steps(run, step + 2, process)
                assert "Another fastweight process" in refusal("train", "--out", run)
            finally:
                process.send_signal(number)
            result = json.loads(process.communicate()[0])
        step = result["step"]
        assert (process.returncode, result["stop_reason"]) == (128 + number, number.name)
        assert checkpoints(run)[-1].name == f"step-{step:08}"
        assert metrics(run)[-1]["step"] == step
        assert "val_loss" in metrics(run)[-1]
    for folder in (run, tmp_path / "straight"):
        assert fastweight(*settings, folder, "--stop-after", step + 2).status == 0
    assert_same_run(run, tmp_path / "straight")


def test_a_finished_run_is_left_alone(corpus, run):
    before = snapshot(run)
    for command in ((), (corpus, *RECIPE, "--steps", 40)):
        assert fastweight_json("train", "--out", run, *command)["stop_reason"] == "steps"
    assert snapshot(run) == before


DAMAGE = {
    "flipped": lambda path, data: path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
    "truncated": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "missing": lambda path, data: path.unlink(),
}
PARTS = ["model.safetensors", "optimizer.safetensors", "best.safetensors"]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("part", [*PARTS, "state.json", "checksums.sha256"])
def test_a_damaged_checkpoint_is_reported_and_replayed(finished, run, part, damage):
    path = checkpoints(run)[-1] / part
    DAMAGE[damage](path, path.read_bytes())
    outcome = fastweight("train", "--out", run)
    assert "step-00000040 is damaged" in outcome.stderr
    assert "Resuming from step 30" in outcome.stderr
    assert_same_run(run, finished)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_best_model_is_refused_and_then_rebuilt(finished, run, damage):
    path = run / "best" / "model.safetensors"
    DAMAGE[damage](path, path.read_bytes())
    refusal("generate", run, "--prompt", "the")
    assert "Rebuilding the best model" in fastweight("train", "--out", run).stderr
    assert_same_run(run, finished)


def test_a_changed_digit_in_the_stored_settings_is_refused(run):
    path = run / "fastweight-run.json"
    whole = path.read_text()
    path.write_text(whole.replace('"clip_norm": 1.0', '"clip_norm": 3.0'))
    assert "does not match its checksum" in refusal("train", "--out", run)
    path.write_text(whole)
    assert fastweight("train", "--out", run).status == 0


def test_with_no_checkpoint_left_it_does_not_start_over(corpus, run):
    for folder in checkpoints(run):
        (folder / "state.json").unlink()
    before = snapshot(run)
    assert "Every checkpoint" in refusal("train", corpus, "--out", run)
    assert snapshot(run) == before
    shutil.rmtree(run / "checkpoints")
    assert "holds no checkpoint" in refusal("train", corpus, "--out", run)


def test_a_lost_cache_is_rebuilt_with_the_vocabulary_that_the_run_chose(tmp_path):
    # So much text that the recipe, told nothing of the model's size, would choose a larger one.
    text, run = tmp_path / "numbers.txt", tmp_path / "run"
    text.write_text("".join(f"{n} {n * n}\n" for n in range(70_000)))
    flags = ("--d-model", 32, "--layers", 1, "--steps", 9, "--stop-after", 1)
    fastweight_json("train", text, "--out", run, *flags)
    shutil.rmtree(run / "data")
    assert fastweight_json("train", text, "--out", run, "--stop-after", 2)["step"] == 2
    assert fastweight_json("info", run)["settings"]["shape"]["vocab_size"] == 512


def test_a_full_disk_is_one_message_and_loses_nothing(corpus, finished, tmp_path):
    resource = pytest.importorskip("resource")
    fastweight_json("train", corpus, "--out", tmp_path, *RECIPE, "--steps", 40, "--stop-after", 20)
    before = snapshot(tmp_path / "checkpoints")
    outcome = fastweight_process(
        *("train", "--out", tmp_path),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert outcome.status == 1
    assert "error: Could not write" in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert snapshot(tmp_path / "checkpoints") == before
    fastweight_json("train", "--out", tmp_path)
    assert_same_run(tmp_path, finished)


def test_conflicts_are_named_and_change_nothing(corpus, run, tmp_path):
    other = write_corpus(tmp_path / "other", seed=1)
    fastweight_json("train", other, "--out", tmp_path / "b", "--steps", 1, "--vocab-size", 270)
    tokenizer = tmp_path / "b" / "best" / "tokenizer.json"
    before = snapshot(run)
    for arguments, difference in (
        (("--d-model", 64), "--d-model 64, but it has 32"),
        (("--seed", 5), "--seed 5, but it has 0"),
        ((other,), "the text of the corpus"),
        (("--tokenizer", tokenizer), "tokenizer"),
        ((corpus, "--tokenizer", tokenizer), "tokenizer"),
        (("--vocab-size", 300), "--vocab-size"),
        (("--steps", 30), "would shorten"),
    ):
        assert difference in refusal("train", "--out", run, *arguments)
    assert snapshot(run) == before


@pytest.mark.parametrize("schedule", ["linear", "cosine", "step", "constant"])
def test_a_longer_run_goes_on_without_a_jump_in_the_rate(corpus, tmp_path, schedule):
    fastweight_json(
        "train", corpus, "--out", tmp_path, *RECIPE, "--steps", 40, "--schedule", schedule
    )
    before = metrics(tmp_path)
    outcome = fastweight("train", "--out", tmp_path, "--steps", 100, "--stop-after", 45)
    assert "the rate moves smoothly" in outcome.stderr
    assert fastweight_json("train", "--out", tmp_path)["step"] == 100
    after = metrics(tmp_path)
    assert after[:40] == before
    assert [line["step"] for line in after] == list(range(1, 101))
    rates = [line["lr"] for line in after]
    assert abs(rates[40] - rates[39]) <= 0.1 * max(rates)
    assert max(rates[40:]) > 0.3 * max(rates)


def test_a_timed_run_goes_on_with_the_time_it_had_left(corpus, tmp_path, monkeypatch):
    # A fixed speed, and a clock that counts its readings, make the run the same on any machine.
    monkeypatch.setattr(Hardware, "work_within", lambda self, seconds: 1e10)
    ticks = iter(range(10**9))
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 50)
    fastweight_json("train", corpus, "--out", tmp_path, *TINY, "--time", "20s", "--stop-after", 60)
    used = fastweight_json("info", tmp_path)["seconds"]
    assert 4 < used < 16
    started = time.monotonic()
    assert fastweight_json("train", "--out", tmp_path)["stop_reason"] == "time"
    # The run ends between steps and keeps time back for its last evaluation, so it is not exact.
    assert used + time.monotonic() - started == pytest.approx(20, rel=0.05)
    rates = [line["lr"] for line in metrics(tmp_path)]
    assert 0 < rates[-1] < 0.02 * max(rates)

    assert fastweight_json("train", "--out", tmp_path, "--time", "30s")["step"] > len(rates) + 20
    assert fastweight_json("info", tmp_path)["seconds"] == pytest.approx(30, rel=0.05)


@pytest.mark.parametrize("work", [1e9, 1e13])
def test_a_timed_run_anneals_and_ends_once_it_has_read_enough(corpus, tmp_path, monkeypatch, work):
    """Whether or not its plan foresaw how fast the machine is."""
    monkeypatch.setattr(Hardware, "work_within", lambda self, seconds: work)
    monkeypatch.setattr("fastweight._model.recipe.MOST_TIMED_EPOCHS", 10)
    outcome = fastweight("train", corpus, "--out", tmp_path, *TINY, "--time", "1h", "--json")
    assert json.loads(outcome.stdout)["stop_reason"] == "epochs"
    assert "ended before its time" in outcome.stderr
    lines = metrics(tmp_path)
    assert lines[-1]["epoch"] in (9, 10)
    assert 0 < lines[-1]["lr"] < 0.03 * max(line["lr"] for line in lines)
    for length in ("2h", "30m"):
        assert fastweight_json("train", "--out", tmp_path, "--time", length)["step"] == len(lines)
    assert fastweight_json("train", "--out", tmp_path, "--epochs", 11)["step"] > len(lines)


def test_a_timed_run_that_starts_too_late_still_trains(corpus, tmp_path, monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks) / 50)
    monkeypatch.setattr("fastweight._cli.train.command_started", lambda: time.monotonic() - 60)
    result = fastweight_json("train", corpus, "--out", tmp_path, *TINY, "--time", "5s")
    assert 20 < result["step"] <= 51  # A second's worth, at a tick for each.


def test_the_same_command_changes_nothing_when_its_micro_batch_was_capped(corpus, tmp_path):
    command = ("train", corpus, "--out", tmp_path, *TINY, "--steps", 2, "--micro-batch", 100)
    fastweight_json(*command)
    before = snapshot(tmp_path)
    fastweight_json(*command)
    assert snapshot(tmp_path) == before


def test_more_epochs_can_be_replayed_from_before_the_first_end(corpus, tmp_path):
    command = ("train", corpus, "--out", tmp_path, *TINY, "--checkpoint-every", 1)
    fastweight_json("prepare", corpus, "--out", tmp_path, "--vocab-size", 280)
    windows = len(Windows(TokenCache.open(tmp_path / "data").train, 16, 0))
    # Batches of 6 and 1, and then one of 5. Replayed, they are two of 6.
    assert fastweight_json(*command, "--epochs", 6.5 / windows)["step"] == 2
    assert fastweight_json(*command, "--epochs", 11.5 / windows)["step"] == 3
    tokens = metrics(tmp_path)[-1]["tokens"]
    for folder in checkpoints(tmp_path)[-2:]:
        (folder / "state.json").unlink()
    assert fastweight_json("train", "--out", tmp_path)["stop_reason"] == "epochs"
    assert metrics(tmp_path)[-1]["tokens"] == tokens


def test_a_timed_run_cannot_be_cut_short_within_its_warm_up(corpus, tmp_path):
    options = ("--time", "1h", "--warmup", 50, "--stop-after", 2)
    fastweight_json("train", corpus, "--out", tmp_path, *TINY, *options)
    assert "would shorten" in refusal("train", "--out", tmp_path, "--steps", 5)


def test_the_model_to_start_from_may_be_spelled_another_way(corpus, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ("train", corpus, "--out", "tuned", "--steps", 2, "--init-from")
    fastweight_json(*command, run.name, "--stop-after", 1)
    assert "--init-from elsewhere" in refusal(*command, "elsewhere")
    assert fastweight_json(*command, f"./{run.name}/")["step"] == 2


def test_a_run_outlives_the_reader_of_its_progress(corpus, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, *map(str, ("train", corpus, "--out", tmp_path, *TINY, "--steps", 3))]
    with os.fdopen(writer, "wb") as stderr:
        done = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, stderr=stderr)
    assert done.returncode == 0
    assert json.loads(done.stdout)["step"] == 3
