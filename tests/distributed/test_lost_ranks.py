"""Ranks that die, freeze or lose their agent."""

import contextlib
import json
import os
import re
import signal
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest

from fastweight._distributed import gloo_group
from support.commands import fastweight_json
from support.runs import TINY, metrics, wait_for_steps
from support.torchrun import WORKER, finish, free_port, start_python, start_torchrun

MANUAL = Path(__file__).parents[2] / "docs" / "scaling.md"
ENDLESS = (*TINY, "--steps", 10**6)


@contextlib.contextmanager
def ended_afterwards(*processes):
    try:
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children():
                    child.kill()
            process.kill()
            process.wait()


def test_agents_that_count_restarts_differently_still_meet(corpus, tmp_path):
    """Rank 0 is in a slow step when rank 1 dies, so its agent restarts it with no failure."""
    meeting = ("--nnodes", 2, "--rdzv-backend", "c10d", "--local-addr", "127.0.0.1")
    meeting += ("--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--max-restarts", 1)
    flags = ["train", corpus, "--out", tmp_path, *TINY, "--steps", 8, "--checkpoint-every", 2]
    jobs = json.dumps([("killed_in_a_slow_step", 0, list(map(str, flags)))])
    with ended_afterwards(*(start_torchrun(*meeting, WORKER, jobs) for _ in range(2))) as agents:
        told = "".join(finish(agent)[1] for agent in agents)
    assert sorted(re.findall(r"restart count (\d)", told)) == ["0", "0", "0", "1"]
    assert "Resuming from step 2" in told
    assert metrics(tmp_path)[-1]["step"] == 8


@pytest.mark.parametrize(
    ("frozen", "preparation", "name"),
    [(1, 6, "rank 1"), (0, 0, "another process")],
    ids=["after a preparation longer than the timeout", "with the store that would name it"],
)
def test_a_frozen_rank_ends_the_others(corpus, tmp_path, frozen, preparation, name):
    script = (
        "import os, sys, time\n"
        "from fastweight._cli.app import run\n"
        "from fastweight._train import launch\n"
        "import torch._dynamo\n"  # DDP does, and the ranks must not wait for each other's import.
        "prepare = launch.prepare\n"
        f"launch.prepare = lambda *a, **k: time.sleep({preparation}) or prepare(*a, **k)\n"
        "print(os.getpid(), flush=True), input()\n"
        "sys.exit(run(sys.argv[1:]))\n"
    )
    command = ("-c", script, "train", corpus, "--out", tmp_path, *ENDLESS, "--rank-timeout", "5s")
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ended_afterwards(*(start_python(*command, RANK=n, **world) for n in (0, 1))) as ranks:
        ids = [int(rank.stdout.readline()) for rank in ranks]
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        wait_for_steps(tmp_path, 2, ranks[0])
        os.kill(ids[frozen], signal.SIGSTOP)
        told = ranks[1 - frozen].communicate(timeout=120)[1]
    assert ranks[1 - frozen].returncode == 1
    assert re.search(rf"error: Rank {1 - frozen} waited 5 s for {name} during step \d+\.", told)
    assert "Traceback" not in told


@pytest.mark.parametrize("is_recipe", [True, False], ids=["Slurm recipe", "agent dies"])
def test_a_warning_signal_to_torchrun_saves_and_frees_the_run(corpus, tmp_path, is_recipe):
    manual = MANUAL.read_text("utf-8")
    warning = signal.Signals["SIG" + re.search(r"#SBATCH.* --signal=(\w+)@", manual)[1]]
    options = re.search(r"--signals-to-handle \S+", manual)[0].split() if is_recipe else []
    options += ["--nproc-per-node", 2, "--max-restarts", 3]
    command = ("-m", "fastweight", "train", corpus, "--out", tmp_path, *ENDLESS)
    with ended_afterwards(start_torchrun(*options, *command, is_cold=not is_recipe)) as (agent,):
        wait_for_steps(tmp_path, 2, agent)
        workers = psutil.Process(agent.pid).children()
        try:
            agent.send_signal(warning)
            told = agent.communicate(timeout=120)[1]  # Until the workers have closed it too.
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
    assert "Resuming" not in told
    facts = fastweight_json("info", tmp_path)
    assert facts["stop_reason"] == (warning.name if is_recipe else "SIGHUP")
    step = facts["step"]
    assert step == metrics(tmp_path)[-1]["step"]
    assert fastweight_json("train", "--out", tmp_path, "--stop-after", step + 1)["step"] == step + 1


@pytest.mark.parametrize("abort_hangs", [False, True])
def test_a_failure_under_nccl_does_not_wait_for_the_others(monkeypatch, abort_hangs):
    """NCCL is imitated: its orderly end never returns once a rank is lost."""
    never, imitation = threading.Event(), mock.Mock()
    imitation.is_initialized.return_value = False
    imitation.get_backend.return_value = "cpu:gloo,cuda:nccl"
    imitation.destroy_process_group.side_effect = lambda group: never.wait()
    abort = imitation.distributed_c10d._abort_process_group
    abort.side_effect = never.wait if abort_hangs else None
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name, value in {
        "dist": imitation,
        "_start_default_group": id,
        "_SECONDS_TO_LEAVE": 1,
    }.items():
        monkeypatch.setattr(gloo_group, name, value)
    with pytest.raises(gloo_group.LostRankError), gloo_group.join_process_group():
        raise gloo_group.LostRankError
    never.set()
    assert (abort.call_count, imitation.destroy_process_group.call_count) == (1, 0)
