"""Checks that run inside each rank of `rank_worker.py`, around one command."""

import contextlib
import functools
import gc
from unittest import mock

import torch
import torch.distributed as dist

from fastweight._distributed import gathering, sharded
from fastweight._model.block_stack import Block
from fastweight._model.kernel_check import drop_faulty_kernels
from fastweight._optim.sharding import is_sharded
from fastweight._train import loop, planning, training_state
from fastweight._train.train_step import TrainStep
from support import mixers
from support.faults import without_fused_pass

PROBED_UP = (4 * 48, 48)
"""The shape of each block's `up` at the width for which `few_whole_blocks` works."""


def before(owner, name, note):
    drop_faulty_kernels()  # Its passes come once in a process, and are not to be probed.
    original = getattr(owner, name)

    @functools.wraps(original)
    def noting(*arguments, **keywords):
        note(*arguments, **keywords)
        return original(*arguments, **keywords)

    return mock.patch.object(owner, name, noting)


def new_shared_weights():
    return mock.patch.dict(mixers.SHARED, clear=True)


def another_seed_on_each_rank():
    build = planning.build_network
    return mock.patch.object(
        planning,
        "build_network",
        side_effect=lambda shape, seed, dropout: build(shape, seed + dist.get_rank(), dropout),
    )


def running_ahead():
    return mock.patch.object(loop, "runs_ahead", return_value=True)


@contextlib.contextmanager
def exchange_once_during_the_backward_pass():
    """For three passes a step, through blocks that are large enough for buckets of their own."""
    events = []

    def note_block(block, stream, branch, *rest):
        if branch.requires_grad:
            branch.register_hook(lambda _: events.append("b"))

    def note_sum(tensor, *rest, **keywords):
        events.append("x" * (tensor.numel() > 1000))

    with (
        without_fused_pass(),
        before(Block, "forward", note_block),
        before(dist, "all_reduce", note_sum),
        before(sharded, "reduce_scatter", note_sum),
        before(TrainStep, "__call__", lambda *_: events.clear()),
    ):
        yield
    last_step = "".join(events)
    # With three blocks: none in the first two passes, and one before the last pass has ended.
    assert last_step.startswith("b" * 6), last_step
    assert last_step.index("x") < last_step.rindex("b"), last_step
    assert last_step.count("x") <= 4, last_step


@contextlib.contextmanager
def few_whole_blocks():
    """At no point of building, training, validating or saving, in any precision."""
    counts = []

    def count(*_, **__):
        storages = {
            each.untyped_storage().data_ptr()
            for each in gc.get_objects()
            if type(each) in (torch.Tensor, torch.nn.Parameter)
            and not is_sharded(each)
            and each.shape in (PROBED_UP, PROBED_UP[::-1])
        }
        counts.append(len(storages - {0}))

    gc.collect()
    gc.freeze()  # Or each count would walk through all of torch.
    with (
        before(Block, "__init__", count),
        before(Block, "forward", count),
        before(gathering, "gather_like", count),
        before(training_state.TrainingState, "load", count),
    ):
        yield
    gc.unfreeze()
    assert 2 <= max(counts) <= 4, max(counts)  # `up` and `down` of two of the six blocks.
