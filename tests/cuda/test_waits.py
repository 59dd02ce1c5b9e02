"""Counts a step's waits for the device, with the meta device in a GPU's place.

Its tensors have no values, so every look at one shows, and so does every copy to or from it. This
cannot see a wait inside one of torch's CUDA kernels. test_commands_on_a_gpu.py counts those too.
"""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastweight as api
from fastweight._distributed.gradient_exchange import GradientExchange
from fastweight._ops import transfers
from fastweight._optim.precision import Precision
from fastweight._train import loop
from fastweight._train.train_step import BatchFeed
from fastweight._train.training_state import TrainingState

pytest.importorskip("triton")

from triton.runtime.jit import KernelInterface

from support.absent_card import using_triton_forms

META, aten = torch.device("meta"), torch.ops.aten


class Waits(TorchDispatchMode):
    """An operation whose result's size depends on values raises, as it must on the meta device."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operation is aten._local_scalar_dense.default and arguments[0].is_meta:
            self.count += 1
            return 1.0
        if operation is aten._to_copy.default:
            source, target = arguments[0], keywords.get("device", arguments[0].device)
            self.count += source.device != target and not keywords.get("non_blocking")
            if source.is_meta and target != META:
                return torch.ones(source.shape, dtype=source.dtype)
        return operation(*arguments, **keywords)


def waits_in_a_step(corpus, run, runs_ahead, **settings):
    with mock.patch.object(loop.Trainer, "_validate", autospec=True, side_effect=EOFError) as end:
        shape = {"d_model": 32, "layers": 2, "window": 48, "batch_size": 4, "micro_batch": 2}
        with pytest.raises(EOFError):
            api.train(
                corpus, run, steps=1, device="cpu", dropout=0.1, clip_value=1, **shape, **settings
            )
    trainer = end.call_args.args[0]
    step, network = trainer._take_step, trainer.state.network.to(META)
    step = dataclasses.replace(
        step,
        state=TrainingState(
            network, step.plan, Precision.FP32, len(trainer.job.windows), step.group
        ),
        feed=BatchFeed(trainer.job.plan, trainer.job.windows, trainer.job.recall, META),
        exchange=GradientExchange(),
        device=META,
        precision=mock.Mock(autocast=lambda device: contextlib.nullcontext()),
        runs_ahead=runs_ahead,
    )
    launch = mock.Mock()
    with (
        using_triton_forms(),
        mock.patch.object(KernelInterface, "__getitem__", return_value=launch),
        mock.patch.object(transfers, "runs_ahead", return_value=runs_ahead),
        mock.patch.object(torch, "get_device_module"),
        Waits() as waits,
    ):
        step(1.0)()
    assert launch.call_count >= 2 * 2 * 4
    return waits.count


@pytest.mark.parametrize(
    "settings",
    [{"mixer": "delta,attention"}, {"recall": "off", "optimizer": "adamw"}, {"arch": "axiom"}],
    ids=str,
)
def test_an_ordinary_step_never_waits(corpus, tmp_path, settings):
    assert waits_in_a_step(corpus, tmp_path, True, **settings) == 0


def test_the_count_sees_the_waits_of_a_step_that_does_not_run_ahead(corpus, tmp_path):
    # For each micro-batch two uploads, then the loss, the norm and the count of clipped entries.
    assert waits_in_a_step(corpus, tmp_path, False, recall="off") >= 2 * 2 + 3
