"""The architectures, by the name that `--arch` and stored models give them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fastweight._errors import InputError
from fastweight._model.axiom import AxiomNetwork, AxiomShape
from fastweight._model.network import Network, Shape
from fastweight._model.ttt import TTTNetwork, TTTShape

ARCHITECTURES: dict[str, tuple[type[Shape], Callable[[Any, float], Network]]] = {
    "ttt": (TTTShape, TTTNetwork),
    "axiom": (AxiomShape, AxiomNetwork),
}


def build_network(arch: str, shape: Mapping[str, Any], dropout: float = 0.0) -> Network:
    if arch not in ARCHITECTURES:
        raise InputError(f"This release does not know the architecture {arch!r}. Upgrade it.")
    shape_type, network_type = ARCHITECTURES[arch]
    return network_type(shape_type(**shape), dropout)


def count_parameters(arch: str, shape: Mapping[str, Any]) -> int:
    """Without the memory for the whole network: its layers are all alike."""
    with torch.random.fork_rng(devices=[]):
        one, two = (
            sum(each.numel() for each in build_network(arch, {**shape, "layers": n}).parameters())
            for n in (1, 2)
        )
    return one + (shape["layers"] - 1) * (two - one)


def describe(network: Network) -> tuple[str, dict[str, Any]]:
    """The arguments with which `build_network` makes a network like this one."""
    arch = next(name for name, (kind, _) in ARCHITECTURES.items() if type(network.shape) is kind)
    return arch, dataclasses.asdict(network.shape)
