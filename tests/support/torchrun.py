"""Real processes under torchrun, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.runs import metrics
from support.tolerances import MEAN_LOSS_ROUNDING
from support.warm import warm_python

STRATEGIES = ("ddp", "fsdp")
WORKER = Path(__file__).with_name("rank_worker.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_python(*arguments, is_cold=False, **variables):
    python = sys.executable if is_cold else warm_python()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHON_EXEC"] = python  # For the ranks that torchrun starts.
    environment |= {name: str(value) for name, value in variables.items()}
    paths = [str(WORKER.parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [python, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def start_torchrun(*arguments, port=None, **options):
    address = ("--master-addr", "127.0.0.1", "--master-port", port or free_port())
    return start_python("-m", "torch.distributed.run", *address, *arguments, **options)


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert process.returncode == 0, stderr
    return stdout, stderr


def on_ranks(size, jobs, *options, has_cold_ranks=False):
    """Each job is a fault, a probe or None; the expected exit status; and the flags of `train`.

    Cold ranks import as a user's do, and each has its own seed for hashes.
    """
    listed = [(fault, status, ["train", *map(str, flags)]) for fault, status, flags in jobs]
    arguments = ("--nproc-per-node", size, *options, WORKER, json.dumps(listed))
    python = sys.executable if has_cold_ranks else warm_python()
    return finish(start_torchrun(*arguments, PYTHON_EXEC=python))[1]


def assert_close_run(found, expected):
    for ours, theirs in zip(metrics(found), metrics(expected), strict=True):
        assert ours.keys() == theirs.keys()
        for key in ("step", "batch", "tokens", "lr"):
            assert ours[key] == theirs[key]
        for key in ours.keys() & {"loss", "val_loss", "val_bits_per_byte"}:
            assert ours[key] == pytest.approx(theirs[key], abs=MEAN_LOSS_ROUNDING)
        # The gradient is more sensitive than the loss: rounding moves its norm by up to 2e-5.
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], abs=1e-3)
