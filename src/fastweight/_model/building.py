"""From a shape and a seed to a network, and the digest that identifies its weights."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from fastweight._model.architectures import architecture_of
from fastweight._model.network import Network, Role
from fastweight._model.shape import Shape


def build_network(shape: Shape, seed: int = 0, dropout: float = 0.0) -> Network:
    """The same seed gives the same weights. The caller's random numbers are not disturbed."""
    with _seeded(seed):
        network = architecture_of(shape).build(shape, dropout)
    network.seed = seed
    if (frozen := network.parameters_in(Role.FROZEN)) and network.device.type != "meta":
        network.frozen_digest = weights_digest(frozen)
    return network


@contextlib.contextmanager
def building_by_block(
    shape: Shape, seed: int, dropout: float
) -> Iterator[tuple[Network, Iterator[nn.Module]]]:
    """Once the blocks are used up, it is as `build_network` gives it, less its `frozen_digest`."""
    with _seeded(seed):
        network, blocks = architecture_of(shape).build_by_block(shape, dropout)
        network.seed = seed
        yield network, blocks


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):  # One at a time, for a mapping may read them on demand.
        tensor = weights[name]
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
