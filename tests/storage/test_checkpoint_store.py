import contextlib
import hashlib
import itertools
import os
import shutil
import signal
import subprocess
import traceback
from pathlib import Path

import pytest
import torch

from fastweight._errors import FastweightError, InputError
from fastweight._storage.tensor_files import write_tensors
from fastweight.checkpoint import CheckpointStore

FILES = ["model.safetensors", "optimizer.safetensors", "state.json", "checksums.sha256"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture(autouse=True)
def rename_as_windows_does(monkeypatch):
    rename = os.replace

    def only_to_a_free_name(source, target):
        if os.path.isdir(source) and os.path.lexists(target):
            raise FileExistsError(target)
        rename(source, target)

    monkeypatch.setattr(os, "replace", only_to_a_free_name)


def save(folder, step, value=None, keep=3, size=2):
    value = step if value is None else value
    tensors = {stem: {"w": torch.full((size,), value)} for stem in ("model", "optimizer")}
    return CheckpointStore(folder, keep).save(step, tensors, {"value": value})


def latest(folder):
    """The newest (step, value), having checked that all its parts are of the same save."""
    checkpoint = CheckpointStore(folder).load_latest()
    if checkpoint is None:
        return None
    value = checkpoint.state["value"]
    for stem in ("model", "optimizer"):
        assert checkpoint.tensors(stem)["w"].tolist() == [value, value]
    return checkpoint.step, value


def names(*steps):
    return [f"step-{step:08d}" for step in steps]


def listing(folder):
    return sorted(os.listdir(folder))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def damage(path):
    (path / "model.safetensors").write_bytes(b"")


def test_none_before_the_first_save(tmp_path):
    assert latest(tmp_path / "absent") is None
    assert listing(tmp_path) == []


def test_keeps_the_newest_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    for step in (0, 5, 99_999_999, 100_000_000):
        path = save(tmp_path, step, keep=2)
    (path / "._model.safetensors").touch()
    assert set(listing(tmp_path)) == {"notes.txt", *names(99_999_999, 100_000_000)}
    assert listing(path) == sorted([*FILES, "._model.safetensors"])
    assert latest(tmp_path) == (10**8, 10**8)


@pytest.mark.parametrize("name", FILES)
def test_any_damage_to_any_file_falls_back_and_is_reported(tmp_path, caplog, name):
    save(tmp_path, 1)
    file = save(tmp_path, 2) / name
    whole = file.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 2]) + whole[i + 1 :] for i in range(len(whole))]
    truncated = [whole[:i] for i in range(len(whole))]
    for content in (*flipped, *truncated, whole + b"\n", None):
        file.unlink()
        if content is not None:
            file.write_bytes(content)
        caplog.clear()
        assert CheckpointStore(tmp_path).load_latest().step == 1
        assert "step-00000002 is damaged" in caplog.text


def test_refuses_when_none_is_whole_and_changes_nothing(tmp_path):
    damage(save(tmp_path, 1))
    (tmp_path / "step-00000002").mkdir()
    (tmp_path / ".step-00000003.partial").mkdir()
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"sha256 is missing.*safetensors does not match"):
        latest(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_later_format_is_neither_passed_over_nor_replaced(tmp_path):
    save(tmp_path, 1)
    path = save(tmp_path, 2)
    state = b'{"format": "fastweight-checkpoint", "version": 2}'
    (path / "state.json").write_bytes(state)
    checksums = f"{hashlib.sha256(state).hexdigest()}  state.json\n"
    (path / "checksums.sha256").write_bytes(checksums.encode())
    before = snapshot(tmp_path)
    for attempt in (lambda: latest(tmp_path), lambda: save(tmp_path, 1), lambda: save(tmp_path, 2)):
        with pytest.raises(InputError, match="Upgrade fastweight"):
            attempt()
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("step", [15, 20, 35])
def test_damaged_checkpoints_do_not_push_out_whole_ones(tmp_path, step):
    for path in [save(tmp_path, old) for old in (10, 20, 30)][1:]:
        damage(path)
    save(tmp_path, step, keep=2)
    assert listing(tmp_path) == names(10, step)
    assert latest(tmp_path) == (step, step)


def test_refuses_to_save_behind_a_whole_checkpoint(tmp_path):
    save(tmp_path, 9)
    with pytest.raises(InputError, match="step-00000009 is later"):
        save(tmp_path, 3)
    assert listing(tmp_path) == names(9)


@pytest.mark.parametrize(
    ("step", "tensors", "state", "message"),
    [
        (-1, {}, {}, "step must"),
        (1, {}, {"loss": float("inf")}, "not JSON"),
        (1, {}, {"rng": torch.ones(1)}, "not JSON"),
        (1, {"../model": {}}, {}, "cannot name a file"),
        (1, {"model": {}, "Model": {}}, {}, "cannot name a file"),
        (1, {"weight": torch.ones(1)}, {}, "must map names"),
        (1, {"optimizer": {"lr": 0.1}}, {}, "lr is not a dense tensor"),
    ],
)
def test_a_bad_save_loses_nothing(tmp_path, step, tensors, state, message):
    save(tmp_path, 1)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=message):
        CheckpointStore(tmp_path).save(step, tensors, state)
    assert snapshot(tmp_path) == before


def test_parts_written_by_several_ranks_are_united(tmp_path):
    store = CheckpointStore(tmp_path)
    staged = store._begin(4)
    for stem, name in [("m-00000", "a"), ("m-00001", "b"), ("m-ema", "a"), ("m-ema-00001", "a")]:
        write_tensors(staged / f"{stem}.safetensors", {name: torch.tensor(ord(name))})
    assert store.load_latest() is None
    store._commit(4, None)
    checkpoint = store.load_latest()
    assert dict(checkpoint.tensors("m")) == {"a": 97, "b": 98}
    with pytest.raises(InputError, match="tensor a is in both"):
        checkpoint.tensors("m-ema")
    with pytest.raises(InputError, match="no tensors called 'other'"):
        checkpoint.tensors("other")


def test_version_1_fixture_loads():
    folder = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"
    checkpoint = CheckpointStore(folder).load_latest()
    assert (checkpoint.step, checkpoint.state) == (7, {"best_loss": 1.5})
    assert checkpoint.tensors("model")["weight"].tolist() == [[0, 1], [2, 3]]
    assert dict(checkpoint.tensors("optimizer")) == {"a": 1, "b": 2}


def in_child(work, *arguments):
    """Run `work` in a forked process, and return its exit code: minus the signal if killed."""
    if (child := os.fork()) == 0:
        try:
            work(*arguments)
        except BaseException:
            with contextlib.suppress(OSError):  # A limit on file sizes also holds for stderr.
                traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def save_until_killed(folder, fatal_call):
    calls = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            if next(calls) == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("mkdir", "chmod", "fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))
    save(folder, 2, value=22, keep=1)


@posix_only
@pytest.mark.parametrize(
    ("whole", "damaged"),
    [
        pytest.param([], [], id="first"),
        pytest.param([1], [], id="pruning"),
        pytest.param([2], [], id="same-step"),
        pytest.param(["step-00000002.replaced"], [2], id="replaced-and-damaged"),
        pytest.param([1], [2, 3], id="replay"),
    ],
)
def test_a_kill_at_any_stage_leaves_the_old_checkpoint_or_the_new(tmp_path, whole, damaged):
    start = tmp_path / "start"
    start.mkdir()
    for step in whole:
        if isinstance(step, str):
            save(tmp_path / "elsewhere", 2).rename(start / step)
        else:
            save(start, step)
    for step in damaged:
        damage(save(tmp_path / "damaged", step))
        (tmp_path / "damaged" / names(step)[0]).rename(start / names(step)[0])

    outcomes = []
    for fatal_call in itertools.count():
        folder = shutil.copytree(start, tmp_path / str(fatal_call))
        code = in_child(save_until_killed, folder, fatal_call)
        outcomes.append(latest(folder))
        assert all(listing(path) == sorted(FILES) for path in folder.glob("step-*"))
        save(folder, 2, value=23, keep=1)
        assert (listing(folder), latest(folder)) == (names(2), (2, 23))
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert len(outcomes) > 20
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [latest(start), (2, 22)]


def save_past_a_size_limit(folder, size, on_limit):
    import resource

    signal.signal(signal.SIGXFSZ, on_limit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
    with pytest.raises(FastweightError, match=r"File too large.*Free some space"):
        save(folder, 1, value=11, keep=1, size=size)


@posix_only
@pytest.mark.parametrize("size", [2, 1000], ids=["in-the-checksums", "in-the-tensors"])
def test_a_write_that_fails_or_is_killed_halfway_loses_nothing(tmp_path, size):
    save(tmp_path, 1)
    before = snapshot(tmp_path)
    assert in_child(save_past_a_size_limit, tmp_path, size, signal.SIG_DFL) == -signal.SIGXFSZ
    assert latest(tmp_path) == (1, 1)
    assert in_child(save_past_a_size_limit, tmp_path, size, signal.SIG_IGN) == 0
    assert snapshot(tmp_path) == before


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("may not mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize("files_that_fit", range(len(FILES)))
def test_a_full_disk_leaves_the_last_checkpoint_whole(small_disk, files_that_fit):
    folder, filler = small_disk / "checkpoints", small_disk / "filler"
    save(folder, 1)
    before = snapshot(folder)
    space = os.statvfs(small_disk)
    filler.write_bytes(bytes((space.f_bavail - files_that_fit) * space.f_frsize))
    with pytest.raises(FastweightError, match=r"No space left.*Free some space"):
        save(folder, 2, keep=1)
    assert snapshot(folder) == before
    filler.unlink()
    save(folder, 2, keep=1)
    assert latest(folder) == (2, 2)
