"""Muon for a training run, whose processes divide the orthogonalisation among them."""

import torch
import torch.distributed as dist
from torch import Tensor

from fastweight._distributed.process_group import ProcessGroup
from fastweight._model.network import Network, Role
from fastweight._ops.newton_schulz import orthogonalise
from fastweight._optim.muon import Muon
from fastweight._plan.plan import Plan

# Up to this width a matrix fits a core's cache, which the native orthogonalisation relies on.
_WIDEST_IN_CACHE = 512


class SharedMuon(Muon):
    def __init__(self, network: Network, plan: Plan, group: ProcessGroup) -> None:
        super().__init__(
            network,
            network.parameters_in(Role.MATRIX),
            plan.lr,
            plan.momentum,
            plan.weight_decay,
            adamw_lr=plan.adamw_lr,
            adamw_betas=plan.betas,
            adamw_weight_decay=plan.adamw_weight_decay,
        )
        self._rank, self._world_size = group.rank, group.world_size
        self._fit_in_cache = network.shape.d_model <= _WIDEST_IN_CACHE

    def _orthogonalise(self, matrices: list[Tensor]) -> list[Tensor]:
        """Every process has the same matrices, so each does its part of them and passes that on."""
        if self._world_size == 1:
            return orthogonalise(matrices, fit_in_cache=self._fit_in_cache)
        results = [matrix.contiguous() for matrix in matrices]
        if own := results[self._rank :: self._world_size]:
            torch._foreach_copy_(own, orthogonalise(own, fit_in_cache=self._fit_in_cache))
        sending = [
            dist.broadcast(result, index % self._world_size, async_op=True)
            for index, result in enumerate(results)
        ]
        for transfer in sending:
            transfer.wait()
        return results
