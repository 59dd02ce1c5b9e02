"""Muon for a training run, whose processes divide the orthogonalisation among them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastweight._distributed.gloo_group import all_gather
from fastweight._distributed.process_group import ProcessGroup
from fastweight._model.network import Network, Role
from fastweight._ops.forms import runs_natively
from fastweight._ops.muon_step import GroupSettings, MuonStep, Trained
from fastweight._ops.newton_schulz import orthogonalise
from fastweight._optim.adamw import Group
from fastweight._optim.muon import Muon, in_buckets
from fastweight._optim.sharding import is_sharded
from fastweight._plan.plan import Plan

# Up to this width a matrix fits a core's cache, which the native orthogonalisation relies on.
_WIDEST_IN_CACHE = 512


def _multiplications(matrix: Tensor) -> int:
    """Of one Newton–Schulz step: two products with the matrix, and a square of its Gram matrix."""
    short, long = sorted(matrix.shape)
    return short * short * (2 * long + short)


def deal(matrices: Iterable[Tensor], ranks: int) -> list[list[Tensor]]:
    """Each rank's matrices. The dearest that is left goes to the rank with the least work."""
    hands, loads = [list[Tensor]() for _ in range(ranks)], [0] * ranks
    for matrix in sorted(matrices, key=_multiplications, reverse=True):
        rank = loads.index(min(loads))
        hands[rank].append(matrix)
        loads[rank] += _multiplications(matrix)
    return hands


class SharedMuon(Muon):
    def __init__(self, network: Network, plan: Plan, group: ProcessGroup) -> None:
        matrices = network.parameters_in(Role.MATRIX)
        super().__init__(
            network,
            matrices,
            plan.lr,
            plan.momentum,
            plan.weight_decay,
            adamw_lr=plan.adamw_lr,
            adamw_betas=plan.betas,
            adamw_weight_decay=plan.adamw_weight_decay,
        )
        self._rank, self._world_size = group.rank, group.world_size
        self._fit_in_cache = network.shape.d_model <= _WIDEST_IN_CACHE
        hands = deal(matrices.values(), group.world_size)
        self._owners = {matrix: rank for rank, hand in enumerate(hands) for matrix in hand}
        rounds = itertools.zip_longest(*map(in_buckets, hands), fillvalue=list[Tensor]())
        self._rounds = [list(itertools.chain(*buckets)) for buckets in rounds]
        self._bound: tuple[list[int], MuonStep | None] = [], None

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        if closure or (fused := self._fused_step()) is None:
            return super().step(closure)
        if not self._is_skipped:
            fused([_settings_of(group) for group in self.param_groups])
        return None

    def _fused_step(self) -> MuonStep | None:
        """The kernel for all groups at once, which is bound anew only when a tensor has moved."""
        first = self.param_groups[0]["params"][0]
        if not (
            self._world_size == 1 and self._fit_in_cache and first.is_cpu and runs_natively(first)
        ):
            return None
        groups = [
            [self._trained(each, group) for each in group["params"] if each.grad is not None]
            for group in self.param_groups
        ]
        tensors = [x for group in groups for each in group for x in each if x is not None]
        if (places := [each.data_ptr() for each in tensors]) != self._bound[0]:
            fits = all(each.is_contiguous() and each.dtype == torch.float32 for each in tensors)
            self._bound = places, MuonStep(groups) if tensors and fits else None
        return self._bound[1]

    def _trained(self, parameter: Any, group: Group) -> Trained:
        state = self._state_of(parameter, group)
        return Trained(parameter, parameter.grad, *(state[slot] for slot in self._slots(group)))

    def _buckets(self, matrices: list[Tensor]) -> Iterable[list[Tensor]]:
        """In each round every rank works on one bucket of its own. They are in the ranks' order.

        The rounds never change, since an exchange leaves every matrix with a gradient.
        """
        return super()._buckets(matrices) if self._world_size == 1 else self._rounds

    def _orthogonalise(self, parts: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
        if self._world_size == 1:
            return orthogonalise(parts, fit_in_cache=self._fit_in_cache)
        hands = [list[int]() for _ in range(self._world_size)]
        for index, parameter in enumerate(parameters):
            hands[self._owners[parameter]].append(index)
        if is_sharded(parameters[0]):
            return self._through_owners(parts, [each.shape for each in parameters], hands)
        return self._from_owners(parts, hands)

    def _from_owners(self, matrices: list[Tensor], hands: list[list[int]]) -> list[Tensor]:
        """Every rank has all the matrices, so only the results travel."""
        own = [matrices[index] for index in hands[self._rank]]
        sizes = [[matrices[index].numel() for index in hand] for hand in hands]
        sent = matrices[0].new_empty(max(map(sum, sizes)))
        results = orthogonalise(own, fit_in_cache=self._fit_in_cache)
        for place, result in zip(_cut(sent, sizes[self._rank]), results, strict=True):
            place.view(result.shape).copy_(result)
        received = sent.new_empty(self._world_size, len(sent))
        all_gather(received.flatten(), sent)
        flat = itertools.chain(*map(_cut, received, sizes))
        return [each.view(matrix.shape) for each, matrix in zip(flat, matrices, strict=True)]

    def _through_owners(
        self, parts: list[Tensor], shapes: list[torch.Size], hands: list[list[int]]
    ) -> list[Tensor]:
        """Each rank sends its rows of a matrix to the owner, and gets those of the result back."""
        own = [shapes[index] for index in hands[self._rank]]
        rows = [_rows_by_rank(count, self._world_size) for count, _ in own]
        pieces = [
            [each[rank] * shape[1] for each, shape in zip(rows, own, strict=True)]
            for rank in range(self._world_size)
        ]
        to_owners = [sum(parts[index].numel() for index in hand) for hand in hands]
        from_ranks = list(map(sum, pieces))
        outward = torch.cat([part.flatten() for part in parts])
        inward = outward.new_empty(sum(from_ranks))
        dist.all_to_all_single(inward, outward, from_ranks, to_owners)

        by_matrix = list(zip(*map(_cut, inward.split(from_ranks), pieces), strict=True))
        matrices = [torch.cat(each).view(shape) for each, shape in zip(by_matrix, own, strict=True)]
        results = orthogonalise(matrices, fit_in_cache=self._fit_in_cache)
        for places, result, counts in zip(by_matrix, results, rows, strict=True):
            for place, piece in zip(places, result.split(counts), strict=True):
                place.view(piece.shape).copy_(piece)

        dist.all_to_all_single(outward, inward, to_owners, from_ranks)
        flat = outward.split([part.numel() for part in parts])
        return [each.view(part.shape) for each, part in zip(flat, parts, strict=True)]


def _settings_of(group: Group) -> GroupSettings:
    beta1, beta2 = (group["momentum"], 0) if group["muon"] else group["betas"]
    return GroupSettings(group["lr"], group["weight_decay"], beta1, beta2, group["eps"])


def _cut(flat: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return flat.split([*sizes, len(flat) - sum(sizes)])[:-1]


def _rows_by_rank(rows: int, ranks: int) -> list[int]:
    """As FSDP2 divides them: the last ranks get what is left, which may be nothing."""
    most = -(-rows // ranks)
    return [max(0, min(most, rows - rank * most)) for rank in range(ranks)]
