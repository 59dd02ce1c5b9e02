"""How several processes share one network: DDP or FSDP2.

Each process first works through its windows on the bare network, with no collective under way.
Then all make one empty pass through the wrapper, which exchanges the gradients that they have
gathered. So a process can have no windows, or run out of memory and start again, and no other
is left waiting in a collective. The price is that the exchange does not overlap the backward
pass, and that under FSDP the weights and gradients are whole while a step lasts.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import InputError
from fastweight._model.network import Network


class _EmptyPass(nn.Module):
    def __init__(self, weights: nn.Module) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, zero: Tensor) -> Tensor:
        return zero * torch.stack([each.sum() for each in self.weights.parameters()]).sum()


class Replica:
    """This process's copy of the network. Make it before the optimizer: FSDP swaps parameters."""

    def __init__(
        self, network: Network, group: ProcessGroup, parallel: str, device: torch.device
    ) -> None:
        self._zero = torch.zeros((), device=device)
        self._network = network
        stored = network.stored_tensors()
        self._buffer_names = [name for name, _ in network.named_buffers() if name in stored]
        self._wrapper: Any = None
        self._is_sharded = group.world_size > 1 and parallel == "fsdp"
        if self._is_sharded:
            self._wrapper = _shard(network, group, device)
        elif group.world_size > 1:
            # DDP is not shown the buffers, which are `share_buffers`' concern.
            parameters = nn.ParameterList(network.parameters())
            self._wrapper = nn.parallel.DistributedDataParallel(_EmptyPass(parameters))
            # DDP lays out its buckets anew after one pass, which changes how sums are rounded.
            # Getting that over with makes the first step after a resume like any other.
            self.average_gradients()
            self.average_gradients()
            network.zero_grad()

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Within this, the network can be called. All processes must enter it."""
        if not self._is_sharded:
            yield
            return
        self._wrapper.unshard()
        yield
        self._wrapper.reshard()

    def average_gradients(self) -> None:
        if self._wrapper is not None:
            self._wrapper(self._zero).backward()

    def share_buffers(self) -> None:
        """A checkpoint holds those of rank 0, so only with them is a resume exact."""
        if self._wrapper is not None:
            for buffer in map(self._network.get_buffer, self._buffer_names):
                shared = buffer.contiguous()
                dist.broadcast(shared, 0)
                buffer.copy_(shared)


def _shard(network: Network, group: ProcessGroup, device: torch.device) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if any(parameter.ndim == 0 for parameter in network.parameters()):
        raise InputError("FSDP cannot shard this model's scalar weights. Give --parallel ddp.")
    mesh = init_device_mesh(device.type, (group.world_size,))
    return fully_shard(_EmptyPass(network), mesh=mesh, reshard_after_forward=False)
