"""Under torchrun, runs several commands in one process group, some with a fault on rank 1."""

import contextlib
import itertools
import json
import os
import signal
import sys
from unittest import mock

import torch

import support.mixers  # noqa: F401 (it registers them)
from fastweight._cli.app import run
from fastweight._distributed.process_group import join_process_group
from fastweight._ops.recall_gate import gated_loss


def infinite_gradient(hidden, call):
    if call == 3:
        hidden.register_hook(lambda gradient: gradient * torch.inf)


def out_of_memory(hidden, call):
    if call >= 3 and len(hidden) > 1:
        hidden.register_hook(lambda gradient: torch.empty(1 << 60, dtype=torch.uint8))


def terminated(hidden, call):
    if call == 3:
        os.kill(os.getpid(), signal.SIGTERM)


def killed_once(hidden, call):
    if call == 6 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


def with_fault(fault):
    calls = itertools.count(1)

    def faulty_loss(hidden, *rest):
        fault(hidden, next(calls))
        return gated_loss(hidden, *rest)

    return mock.patch("fastweight._model.recall.recalling_network.gated_loss", faulty_loss)


with join_process_group() as group:
    for fault, expected_status, arguments in json.loads(sys.argv[1]):
        is_faulty = fault and group.rank == 1
        with with_fault(globals()[fault]) if is_faulty else contextlib.nullcontext():
            assert run(arguments) == expected_status, arguments
