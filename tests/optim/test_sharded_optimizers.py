"""Two real FSDP2 ranks against one process. Run as a script, this file is one of the ranks."""

import contextlib
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fastweight._optim.sharding import copy_whole_into, local, whole
from fastweight.optim import (
    LossScaler,
    guarded_step,
    load_optimizer,
    optimizer_tensors,
    save_optimizer,
)
from support.optim import OPTIMIZERS, assert_identical, backward, make_model, take_steps
from support.warm import warm_python

CLIPPING = {"clip_norm": 1.0, "clip_value": 0.2}


def gathered(tensors):
    return {name: whole(tensor).clone() for name, tensor in tensors.items()}


def check_against_one_process(kind, rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def sharded():
        model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))
        return model, OPTIMIZERS[kind](model)

    single, (model, optimizer) = make_model(), sharded()
    reference = OPTIMIZERS[kind](single)
    rows = [len(local(model[layer].weight)) for layer in (0, 3)]
    assert rows == [[5, 1], [4, 0]][rank], "the shards should be uneven, and one empty"

    expected = take_steps(single, reference, range(4), **CLIPPING)
    outcomes = take_steps(model, optimizer, range(4), LossScaler(), **CLIPPING)
    assert all(each.clipped and each.grad_norm > 1 for each in expected)
    assert [each.clipped for each in outcomes] == [each.clipped for each in expected]
    # The shards sum their squares in another order, and four steps carry that rounding on.
    assert [each.grad_norm for each in outcomes] == pytest.approx(
        [each.grad_norm for each in expected], rel=1e-5
    )
    weights = gathered(model.state_dict())
    torch.testing.assert_close(weights, single.state_dict())

    loss = backward(model, 4)
    if rank == 1:
        local(model[0].weight.grad)[0, 0] = torch.inf
    assert not guarded_step(optimizer, LossScaler("none"), loss=loss, **CLIPPING).applied
    assert_identical(gathered(model.state_dict()), weights)

    save_optimizer(optimizer, folder / kind)
    dist.barrier()
    unsharded = OPTIMIZERS[kind](make_model())
    load_optimizer(unsharded, folder / kind)
    torch.testing.assert_close(optimizer_tensors(unsharded), optimizer_tensors(reference))

    twin, resumed = sharded()
    for turn in range(2):  # One rank at a time, so that a collective would time out.
        if turn == rank:
            assert load_optimizer(resumed, folder / kind) == 6
            for name, parameter in twin.named_parameters():
                copy_whole_into(parameter, weights[name])
        dist.barrier()
    take_steps(model, optimizer, [5, 6])
    take_steps(twin, resumed, [5, 6])
    assert_identical(gathered(twin.state_dict()), gathered(model.state_dict()))


def test_two_ranks_match_one_process(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in "01":
            command = [warm_python(), __file__, rank, tmp_path]
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=environment)))
            cleanup.callback(ranks[-1].kill)
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    assert all((tmp_path / kind).exists() for kind in OPTIMIZERS)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    for kind in OPTIMIZERS:
        check_against_one_process(kind, rank, folder)
    dist.destroy_process_group()
