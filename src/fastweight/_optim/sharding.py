"""Treat FSDP2's DTensors and ordinary tensors alike. No gradient flows through a DTensor here."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from fastweight._errors import InputError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    # The module is slow to import, and no DTensor can exist until someone else has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, sharing its memory. It may be empty."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`, detached. For a DTensor this is a collective: every rank must call it."""
    if not is_sharded(tensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.full_tensor().detach()


def gather_like(part: Tensor, like: Tensor) -> Tensor:
    """Join the ranks' parts of a tensor that is divided as `like` is. A collective."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    return whole(
        DTensor.from_local(
            part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
    )


def part_like(whole_tensor: Tensor, like: Tensor) -> Tensor:
    """This rank's part of `whole_tensor`, were it divided as `like` is. Not a collective."""
    if not is_sharded(like):
        return whole_tensor
    from torch.distributed.tensor import distribute_tensor

    return local(
        distribute_tensor(whole_tensor, like.device_mesh, like.placements, src_data_rank=None)
    )


@torch.no_grad()
def copy_whole_into(target: Tensor, whole_tensor: Tensor) -> None:
    """Overwrite this rank's part of `target` with its part of `whole_tensor`. Not a collective."""
    if whole_tensor.shape != target.shape:
        raise InputError(
            f"Cannot copy a tensor of shape {list(whole_tensor.shape)} into one of shape "
            f"{list(target.shape)}. Load it into the model that it was saved from."
        )
    local(target).copy_(part_like(whole_tensor.detach(), target))


def sum_over_parts(values: Sequence[Tensor], tensors: Sequence[Tensor], power: int = 1) -> Tensor:
    """Sum `values[i] ** power`, a scalar about this rank's part of `tensors[i]`, over all parts.

    Replicas count once. With DTensors this takes one small all-reduce per way of dividing them.
    """
    device = values[0].device
    by_layout: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for value, tensor in zip(values, tensors, strict=True):
        layout = (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else (None, ())
        by_layout[layout].append(value if value.device == device else value.to(device))
    totals = []
    for (mesh, placements), members in by_layout.items():
        total = torch.stack(members).pow(power).sum()
        for axis, placement in enumerate(placements):
            if placement.is_partial():
                raise InputError("A gradient is still a partial sum over ranks. Reduce it first.")
            if not placement.is_replicate():
                torch.distributed.all_reduce(total, group=mesh.get_group(axis))
        totals.append(total)
    return sum(totals[1:], totals[0])
