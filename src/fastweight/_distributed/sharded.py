"""`--parallel fsdp`: FSDP2, with each block as a unit. Only a block or two is ever whole."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from fastweight._distributed.gathering import WholeTensors
from fastweight._distributed.gloo_group import all_gather, reduce_scatter
from fastweight._distributed.gradient_exchange import (
    GradientExchange,
    after_backward,
    share_buffers,
)
from fastweight._errors import InputError
from fastweight._model.building import building_by_block, weights_digest
from fastweight._model.network import Network, Role
from fastweight._model.shape import Shape
from fastweight._optim.sharding import is_sharded
from fastweight._progress import log

# It is a danger only to code that changes a block's output in place.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")


def build_sharded(shape: Shape, seed: int, dropout: float, device: torch.device) -> Network:
    """This process's part of what `build_network` gives. Call `note_frozen_weights` next."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    with building_by_block(shape, seed, dropout) as (network, blocks):
        for block in blocks:
            _refuse_scalars(block)
            fully_shard(block, mesh=mesh)
    _refuse_scalars(network)
    if len(_units(network)) < len(network.block_modules()) and dist.get_rank() == 0:
        log.warning("The layers share weights, so every process holds them all during a pass.")
    # The head is needed from the end of the forward pass on, and the embedding is the same tensor.
    fully_shard(network, mesh=mesh, reshard_after_forward=False)
    return network


def _refuse_scalars(module: nn.Module) -> None:
    if any(parameter.ndim == 0 for parameter in module.parameters()):
        raise InputError(
            "FSDP cannot shard scalar weights. Give the same command with --parallel ddp."
        )


def _units(network: Network) -> list[Any]:
    return [each for each in (*network.block_modules(), network) if isinstance(each, FSDPModule)]


def note_frozen_weights(network: Network) -> None:
    """All processes must call this."""
    if frozen := network.parameters_in(Role.FROZEN):
        network.frozen_digest = weights_digest(WholeTensors(frozen))


class _Call(NamedTuple):
    is_reduction: bool
    elements: int
    """Of one process's part."""
    dtype: torch.dtype


class _Collectives:
    """Makes FSDP2's all-gathers and reduce-scatters, and keeps a list of them."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.may_leave_running = False
        self._running: Any = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: Any = None,
        **options: Any,
    ) -> Any:
        if op is None:
            work = all_gather(output_tensor, input_tensor, group=group, **options)
            self.calls.append(_Call(False, input_tensor.numel(), input_tensor.dtype))
            return work
        self.wait()
        # FSDP2 overlaps the backward pass by a second stream, which a CPU does not have.
        is_left_running = self.may_leave_running and input_tensor.is_cpu
        self._running = reduce_scatter(output_tensor, input_tensor, op, group, is_left_running)
        self.calls.append(_Call(True, output_tensor.numel(), output_tensor.dtype))
        return None

    def wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.wait()

    def join_in(self, call: _Call, group: Any, device: torch.device) -> None:
        """Take part in a collective of the other processes, with nothing to give."""
        part = torch.zeros(call.elements, dtype=call.dtype, device=device)
        whole = part.repeat(group.size())
        if call.is_reduction:
            self(part, whole, group, dist.ReduceOp.SUM)
        else:
            self(whole, part, group)


class ShardedExchange(GradientExchange):
    """Make it before the optimizer, and on all processes, since it rehearses a pass."""

    is_lockstep = True

    def __init__(self, network: Network, keeps_whole_gradient: bool) -> None:
        """With `keeps_whole_gradient`, only the last pass of a step exchanges the gradients."""
        self._network, self._device = network, network.device
        units = _units(network)
        self._root = units[-1]
        self._keeps_whole_gradient = keeps_whole_gradient
        self._group = next(self._root.parameters()).device_mesh.get_group()
        self._collectives = _Collectives()
        for unit in units:
            unit.set_custom_all_gather(self._collectives)
            unit.set_custom_reduce_scatter(self._collectives)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        for block in network.block_modules():
            after_backward(block, functools.partial(_fill_missing_gradients, block))
        self._calls_of_a_pass = self._rehearse()
        self._calls_of_the_step: list[_Call] = []

    def _rehearse(self) -> list[_Call]:
        tokens = torch.zeros(1, 2, dtype=torch.int64, device=self._device)
        self._network.eval()(tokens, targets=tokens)[0].backward()
        self._network.train().zero_grad()
        return self._collectives.calls

    def begin_step(self, passes: int) -> None:
        earlier = last = self._calls_of_a_pass
        if self._keeps_whole_gradient:
            earlier = [call for call in last if not call.is_reduction]
        self._calls_of_the_step, self._collectives.calls = earlier * (passes - 1) + last, []
        # FSDP2 adds a reduction's result to an earlier one at once.
        self._collectives.may_leave_running = self._keeps_whole_gradient or passes == 1

    def begin_pass(self, is_last: bool) -> None:
        self._root.set_requires_gradient_sync(is_last or not self._keeps_whole_gradient)

    def finish(self, loss: Tensor) -> Tensor:
        for call in self._calls_of_the_step[len(self._collectives.calls) :]:
            self._collectives.join_in(call, self._group, self._device)
        self._collectives.wait()
        dist.all_reduce(loss)
        share_buffers(self._network)
        return loss

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Autocast's copies of the weights would add up to a whole network, so none is kept."""
        if not torch.is_autocast_enabled(self._device.type):
            yield
            return
        torch.set_autocast_cache_enabled(False)  # Until the autocast around this ends.
        with torch.autograd.graph.saved_tensors_hooks(_save_without_casts, lambda load: load()):
            yield

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        with self.calling():
            yield
        self._root.reshard()


def _save_without_casts(tensor: Tensor) -> Callable[[], Tensor]:
    """A cast of a weight is made again in the backward pass, when the weight is whole again."""
    cast = (tensor if tensor._base is None else tensor._base).grad_fn
    is_cast = cast is not None and cast.name() == "ToCopyBackward0"
    weight = getattr(cast.next_functions[0][0], "variable", None) if cast and is_cast else None
    if not isinstance(weight, nn.Parameter):
        return tensor.detach().detach
    dtype, view = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: weight.detach().to(dtype).as_strided(*view)


def _fill_missing_gradients(block: nn.Module) -> None:
    """FSDP2 exchanges those that exist, and a mixer may use other weights on another process."""
    for parameter in block.parameters():
        if parameter.requires_grad and parameter.grad is None and not is_sharded(parameter):
            parameter.grad = torch.zeros_like(parameter)
