"""Under torchrun, runs several commands in one process group, some with a fault on rank 1."""

import contextlib
import gc
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import torch

import support.mixers  # noqa: F401 (it registers them)
from fastweight._cli.app import run
from fastweight._distributed.gloo_group import join_process_group
from fastweight._model.block_stack import Block
from fastweight._train import loop
from support import rank_probes
from support.faults import in_each_pass, without_fused_pass


def infinite_gradient(hidden, call):
    if call == 3:
        hidden.register_hook(lambda gradient: gradient * torch.inf)


def out_of_memory(hidden, call):
    if call >= 3 and len(hidden) > 1:
        hidden.register_hook(lambda gradient: torch.empty(1 << 60, dtype=torch.uint8))


def never_enough_memory(hidden, call):
    torch.empty(1 << 60, dtype=torch.uint8)


def out_of_memory_in_a_block():
    """In the second block, from the third step on."""
    calls = itertools.count(1)

    def allocate(block, stream, branch, *rest):
        if stream is not None and len(branch) > 1 and next(calls) >= 3:
            torch.empty(1 << 60, dtype=torch.uint8)

    return rank_probes.before(Block, "forward", allocate)


def terminated(hidden, call):
    if call == 3:
        os.kill(os.getpid(), signal.SIGTERM)


def killed_once(hidden, call):
    if call == 6 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


def killed_in_a_slow_step(hidden, call):
    """On the first attempt, rank 1 dies, and rank 0's step lasts until its agent ends it."""
    if call == 3 and (out_folder() / "events.jsonl").read_text().count('"start"') == 1:
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(600)


def rotten_shard_once(hidden, call):
    if call == 3:
        with next(out_folder().glob("data/*/train-00000.bin")).open("rb+") as file:
            file.write(b"\xff\xff")


def out_folder():
    return Path(arguments[arguments.index("--out") + 1])


def with_fault(fault):
    calls = itertools.count(1)

    def count(hidden, targets):
        if hidden.shape[1] > 2:  # FSDP rehearses a pass on two tokens.
            fault(hidden, next(calls))

    return in_each_pass(count)


def context_for(name, rank):
    if name == "own_clock":  # Each process thinks that it owes another time of training.
        return mock.patch.object(loop, "least_training_seconds", return_value=rank / 2)
    if name and hasattr(rank_probes, name):
        return getattr(rank_probes, name)()
    if name == "out_of_memory_in_a_block":  # The fused pass calls no block.
        stack = contextlib.ExitStack()
        stack.enter_context(without_fused_pass())
        if rank == 1:
            stack.enter_context(out_of_memory_in_a_block())
        return stack
    if not name or not (rank == 1 or name == "killed_in_a_slow_step"):
        return contextlib.nullcontext()
    return with_fault(globals()[name])


gc.freeze()  # As the command does, once it has imported torch.
print("restart count", os.environ["TORCHELASTIC_RESTART_COUNT"], file=sys.stderr)
with join_process_group() as group:
    for fault, expected_status, arguments in json.loads(sys.argv[1]):
        with context_for(fault, group.rank):
            assert run(arguments) == expected_status, arguments
