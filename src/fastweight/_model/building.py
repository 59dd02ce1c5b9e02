"""From a shape and a seed to a network."""

import torch

from fastweight._model.architectures import architecture_of
from fastweight._model.digest import weights_digest
from fastweight._model.network import Network, Role
from fastweight._model.shape import Shape


def build_network(shape: Shape, seed: int = 0, dropout: float = 0.0) -> Network:
    """The same seed gives the same weights. The caller's random numbers are not disturbed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = architecture_of(shape).build(shape, dropout)
    network.seed = seed
    if (frozen := network.parameters_in(Role.FROZEN)) and network.device.type != "meta":
        network.frozen_digest = weights_digest(frozen)
    return network
