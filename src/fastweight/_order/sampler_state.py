"""A sampler's saved state: its JSON form, and moving it from one world size to another."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fastweight._errors import InputError
from fastweight._order.epoch_positions import Positions, share
from fastweight._order.permutation import PERMUTATION_VERSION

FORMAT = "fastweight-sampler"
VERSION = 1

# Leaves room for arithmetic on positions in 64 bits.
_LARGEST = 2**62


def whole_number(name: str, value: object, least: int = 0, most: int = _LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most}"
        raise InputError(f"{name} must be {bound}, not {value}.")
    return int(value)


@dataclass(frozen=True)
class Order:
    """What all ranks must agree on."""

    source: str
    length: int
    seed: int | None
    tail: str
    epoch: int

    @classmethod
    def checked(cls, source: str, length: int, seed: int | None, tail: str, epoch: int) -> "Order":
        if not isinstance(source, str) or not source:
            raise InputError(f"source must be a text that names the data set, not {source!r}.")
        if tail not in ("uneven", "drop"):
            raise InputError(f"tail must be 'uneven' or 'drop', not {tail!r}.")
        if seed is not None:
            seed = whole_number("seed", seed, -(2**63), 2**64 - 1)
        return cls(source, whole_number("length", length), seed, tail, whole_number("epoch", epoch))

    def differences(self, other: "Order") -> str:
        theirs = dataclasses.asdict(other)
        return ", ".join(
            f"{name} {value!r} against {theirs[name]!r}"
            for name, value in dataclasses.asdict(self).items()
            if value != theirs[name]
        )


@dataclass(frozen=True)
class RankShare:
    """One rank's place in a topology, and how much of its share it has consumed."""

    rank: int
    world_size: int
    committed: int

    @classmethod
    def checked(cls, rank: int, world_size: int, committed: int = 0) -> "RankShare":
        world_size = whole_number("world_size", world_size, 1)
        rank = whole_number("rank", rank, 0, world_size - 1)
        return cls(rank, world_size, whole_number("committed", committed))


@dataclass(frozen=True)
class SamplerState:
    order: Order
    positions: Positions
    """What was left for all ranks together at the start of the epoch, or at the last reshard."""
    shard: RankShare | None
    """None once consolidated."""

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "permutation": PERMUTATION_VERSION,
            **dataclasses.asdict(self.order),
            "start": self.positions.start,
            "stop": self.positions.stop,
            "deals": [list(counts) for counts in self.positions.deals],
            "shard": dataclasses.asdict(self.shard) if self.shard else None,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "SamplerState":
        if not isinstance(content, Mapping) or content.get("format") != FORMAT:
            raise InputError("This is not a sampler state. Pass what state_dict() returned.")
        for key, newest in (("version", VERSION), ("permutation", PERMUTATION_VERSION)):
            if type(content.get(key)) is int and content[key] > newest:
                raise InputError(
                    f"The sampler state has {key} {content[key]}, but this release reads up to "
                    f"{newest}. Upgrade fastweight."
                )
        try:
            return _parse(content)
        except (InputError, KeyError, TypeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(
                f"The sampler state is damaged: {cause}. Restore it from a copy."
            ) from error


def _parse(content: Mapping[str, Any]) -> SamplerState:
    for key in ("version", "permutation"):
        whole_number(key, content[key], 1)
    order = Order.checked(*(content[field.name] for field in dataclasses.fields(Order)))
    least_stop = 0 if order.tail == "drop" else order.length
    stop = whole_number("stop", content["stop"], least_stop, order.length)
    start = whole_number("start", content["start"], 0, stop)

    size = stop - start
    for counts in content["deals"]:
        whole_number("the width of a deal", len(counts), 1)
        size -= sum(
            whole_number("a count in deals", count, 0, share(size, rank, len(counts)))
            for rank, count in enumerate(counts)
        )
    positions = Positions(start, stop, tuple(map(tuple, content["deals"])))

    shard = None
    if (saved := content["shard"]) is not None:
        shard = RankShare.checked(saved["rank"], saved["world_size"], saved["committed"])
        whole_number("committed", shard.committed, 0, share(size, shard.rank, shard.world_size))

    state = SamplerState(order, positions, shard)
    if unknown := content.keys() - state.to_json().keys():
        raise InputError(f"it has unknown keys {sorted(unknown)}")
    return state


def consolidate(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join every rank's `state_dict()` into one state that belongs to no topology.

    The order of `states` does not matter, and identical copies of a rank are fine.
    """
    parsed = [SamplerState.from_json(state) for state in states]
    if not parsed:
        raise InputError("There are no sampler states to consolidate. Pass one from every rank.")
    first = parsed[0]
    world_size = _shard_of(first).world_size
    committed: dict[int, int] = {}
    for state in parsed:
        shard = _shard_of(state)
        if differences := first.order.differences(state.order):
            raise InputError(
                f"The sampler states differ: {differences}. Pass states that were saved together."
            )
        if (shard.world_size, state.positions) != (world_size, first.positions):
            raise InputError(
                "The sampler states come from different world sizes or reshards, so their samples "
                "may overlap. Pass states that were saved together."
            )
        if committed.setdefault(shard.rank, shard.committed) != shard.committed:
            raise InputError(
                f"Copies of rank {shard.rank} conflict: one has committed {committed[shard.rank]} "
                f"samples and another {shard.committed}. Pass states that were saved together."
            )
    if len(committed) < world_size:
        missing = next(rank for rank in range(world_size) if rank not in committed)
        raise InputError(
            f"The sampler state of rank {missing} is missing: only {len(committed)} of "
            f"{world_size} ranks are here. Pass one from every rank."
        )
    positions = first.positions.without([committed[rank] for rank in range(world_size)])
    return SamplerState(first.order, positions, None).to_json()


def _shard_of(state: SamplerState) -> RankShare:
    if state.shard is None:
        raise InputError("This sampler state is already consolidated. Pass it to reshard().")
    return state.shard


def reshard(state: Mapping[str, Any], rank: int, world_size: int) -> dict[str, Any]:
    """One rank's share of what a consolidated state has left, ready for `load_state_dict`."""
    parsed = SamplerState.from_json(state)
    if parsed.shard is not None:
        raise InputError(
            f"This sampler state belongs to rank {parsed.shard.rank} of {parsed.shard.world_size}. "
            "Pass every rank's state to consolidate() first, and reshard the result."
        )
    return dataclasses.replace(parsed, shard=RankShare.checked(rank, world_size)).to_json()
