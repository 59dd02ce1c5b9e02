"""`fastweight train-semantic` run again: after its end, after a kill, and after other hands."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import filelock
import pytest

from fastweight._axiom.files import read_axiom
from fastweight._train.train_step import TrainStep
from support.commands import COMMAND
from support.corpora import prose, write_files
from support.semantic import Project, one_thread  # noqa: F401

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Killed(BaseException):
    pass


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "one")


@pytest.fixture
def twin(tmp_path):
    return Project(tmp_path / "twin")


def interrupt(project, step, **changes):
    """Invoke, with a SIGTERM arriving during `step`."""
    take_step = TrainStep.__call__

    def signalled(self, rate_share):
        if self.state.counters.step + 1 == step:
            signal.raise_signal(signal.SIGTERM)
        return take_step(self, rate_share)

    with mock.patch.object(TrainStep, "__call__", signalled):
        outcome = project.invoke(**changes)
    assert (outcome.status, outcome.stdout) == (128 + signal.SIGTERM, ""), outcome


def die_while_saving(project, renames):
    """Invoke, and stop once `renames` of the three files are in place."""
    replace, done = os.replace, []

    def dying(source, target):
        if Path(target).parent != project.weights.parent:
            return replace(source, target)
        if len(done) < renames:
            done.append(replace(source, target))
        if len(done) == renames:
            raise Killed
        return None

    with mock.patch("os.replace", dying), pytest.raises(Killed):
        project.invoke()


def test_short_invocations_add_up_to_a_long_one(project, twin):
    for cap in (3, 9, 8):
        last = project.train(step_cap=cap)
    assert twin.train(step_cap=20).stdout == last.stdout
    assert project.files() == twin.files()
    assert project.updates() == 20


def test_the_data_moves_on_even_after_an_invocation_without_gain(project):
    project.train()
    project.train(lr=0, step_cap=3)
    assert "after 10 updates, at window 13" in project.train().stderr


@pytest.mark.parametrize("step", [1, 6, 8])
def test_sigterm_changes_nothing(project, twin, step):
    settings = {"max_tokens": 100, "step_cap": 15}
    project.train(**settings | {"step_cap": 2})
    twin.train(**settings | {"step_cap": 2})
    interrupt(project, step, **settings)
    outcome = project.train(**settings)
    assert f"Resuming from step {step}." in outcome.stderr
    assert outcome.stdout == twin.train(**settings).stdout
    assert (project.files(), project.metrics()) == (twin.files(), twin.metrics())


def test_a_real_kill_changes_nothing(project, twin):
    settings = {"step_cap": 150, "epochs": 99, "patience": 0}
    environment = project.environment(**settings) | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*COMMAND, "train-semantic"], env=environment) as process:
        while not project.weights.exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode != 0
    outcome = project.train(**settings)
    assert "Resuming" in outcome.stderr
    assert outcome.stdout == twin.train(**settings).stdout
    assert (project.files(), project.metrics()) == (twin.files(), twin.metrics())


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("renames", [0, 1, 2, 3])
def test_a_kill_between_the_three_files_is_made_good(project, twin, earlier, renames):
    for _ in range(earlier):
        project.train()
    die_while_saving(project, renames)
    if project.weights.exists():
        read_axiom(project.weights)
    assert "Completing the save" in project.train().stderr
    twin.train(step_cap=10 + 10 * earlier)
    assert project.files() == twin.files()


@pytest.mark.parametrize("stop", [lambda p: interrupt(p, 4), lambda p: die_while_saving(p, 1)])
def test_files_put_there_by_someone_else_win(project, twin, stop):
    project.train()
    stop(project)
    twin.train(step_cap=7, lr=0.02)
    project.put_files(twin.files())
    assert "replaced or deleted" in project.train().stderr
    twin.train()
    assert project.files() == twin.files()


def test_files_replaced_during_training_are_not_overwritten(project, twin):
    twin.train()
    take_step = TrainStep.__call__

    def meddling(self, rate_share):
        project.put_files(twin.files())
        return take_step(self, rate_share)

    with mock.patch.object(TrainStep, "__call__", meddling):
        outcome = project.invoke(lr=0.02)
    assert outcome.status == 1
    assert project.files() == twin.files()


def test_deleting_the_weights_starts_afresh(project):
    project.train()
    first = project.files()
    interrupt(project, 4)
    project.weights.unlink()
    assert "replaced or deleted" in project.train().stderr
    assert project.files() == first


def test_without_moments_the_warm_up_is_needed_again(project):
    project.train()
    project.optim.unlink()
    assert "optimizer starts anew" in project.train().stderr
    assert project.metrics()[0]["lr"] == 0.01 / 4


def test_an_interrupted_invocation_takes_a_lower_cap_and_still_saves(project):
    interrupt(project, 6)
    project.train(step_cap=2)
    assert project.updates() == 7


def test_new_text_ends_an_interrupted_invocation_and_resets_the_loss_to_beat(project):
    project.train()
    interrupt(project, 4)
    write_files(project.corpus, {"c.txt": prose(3).upper()})
    outcome = project.train(lr=0)
    assert "has changed" in outcome.stderr
    assert float(outcome.stdout) > project.meta()["val_ce"] + 0.002


@pytest.mark.parametrize("pattern", ["invocation.json", "*.safetensors"])
def test_damaged_working_state_is_cured_by_deleting_it(project, pattern):
    project.train()
    interrupt(project, 4)
    for path in project.run.rglob(pattern):
        path.write_text("{")
    assert f"Deleting {project.run}" in project.refusal()
    shutil.rmtree(project.run)
    project.train()
    assert project.updates() == 20


def test_two_invocations_cannot_share_a_checkpoint(project):
    project.train()
    with filelock.FileLock(project.run / ".lock"):
        assert "another AXIOM_BPE_CKPT" in project.refusal()


@pytest.mark.parametrize("version", [1, 2])
def test_state_of_each_version_is_read(project, version):
    shutil.copytree(FIXTURES / f"train-semantic-v{version}", project.weights.parent)
    record = project.run / "data" / "invocation.json"
    assert json.loads(record.read_bytes())["version"] == version
    assert "after 10 updates, at window 13" in project.train(dmodel=2).stderr
