"""A step of Muon and of the AdamW beside it, in one call of the kernel of csrc/muon_step.

It changes its inputs, so it is no operator. Its plain form is `optim.Muon`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, sizes


class Trained(NamedTuple):
    """A parameter and its state. One without `squares` and `step` is Muon's."""

    weight: Tensor
    gradient: Tensor
    average: Tensor
    squares: Tensor | None = None
    step: Tensor | None = None


class GroupSettings(NamedTuple):
    """For Muon, `beta1` is the momentum and the last two are not used."""

    rate: float
    weight_decay: float
    beta1: float
    beta2: float
    epsilon: float


class MuonStep:
    """Checks the tensors of each group once, and then updates them in place at each call."""

    def __init__(self, groups: Sequence[Sequence[Trained]]) -> None:
        self._groups = len(groups)
        self._alive = [
            x.detach() for group in groups for each in group for x in each if x is not None
        ]
        rows = [(*_row(each), index) for index, group in enumerate(groups) for each in group]
        # The longest tasks go first, so that the threads finish together.
        rows.sort(key=lambda row: (bool(row[3]), -row[5] * row[6]))
        self._table = torch.tensor(rows, device="cpu")

    def __call__(self, settings: Sequence[GroupSettings]) -> None:
        numbers = torch.tensor(settings, dtype=torch.float64, device="cpu")
        check("settings", numbers, (self._groups, len(GroupSettings._fields)), torch.float64)
        kernels.call("muon_step", len(self._table), self._table, numbers)


def _row(tensors: Trained) -> tuple[int, ...]:
    weight, step = tensors.weight, tensors.step
    assert (step is None) == (tensors.squares is None)
    for each in tensors[:-1]:
        if each is not None:
            check("Each of a parameter's tensors", each, weight.shape)
    if step is not None:
        check("step", step, ())
    shape = sizes("Each matrix", weight, 2) if step is None else (weight.numel(), 1)
    return *(0 if each is None else kernels.address(each) for each in tensors), *shape
