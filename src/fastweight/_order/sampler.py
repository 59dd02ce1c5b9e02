"""A sampler that can stop anywhere in an epoch and go on with any number of ranks."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from fastweight._errors import InputError
from fastweight._order.epoch_positions import Positions, share
from fastweight._order.permutation import PERMUTATION_VERSION, permute

Item = TypeVar("Item", covariant=True)

FORMAT, VERSION = "fastweight-sampler", 1
# Indices are worked out this many at a time, which spreads NumPy's cost per call over many batches.
_BLOCK = 2048
# Leaves room for arithmetic on positions in 64 bits.
_LARGEST = 2**62


class Dataset(Protocol[Item]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Item: ...


class ResumableSampler:
    """Hands one rank its share of an epoch's indices, and remembers how many were consumed.

    `take`, `load_batch` and iteration only *issue* indices. Call `commit` for those you have
    trained on: the state records the commit, so a restore replays whatever was prefetched.

    Args:
        source: The data set's identity, such as a hash. A state of another source is refused.
        length: The number of samples in the data set.
        rank: This process's data rank. Position p of the order belongs to rank p mod `world_size`.
        world_size: The number of data ranks.
        epoch: The epoch to start in.
        seed: Shuffles each epoch differently. None keeps the source order.
        tail: "uneven" lets ranks differ by one sample; "drop" leaves out the epoch's last
            incomplete group of `world_size` samples.
    """

    def __init__(
        self,
        source: str,
        length: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        epoch: int = 0,
        seed: int | None = None,
        tail: Literal["uneven", "drop"] = "uneven",
    ) -> None:
        self._order = Order.checked(source, length, seed, tail, epoch)
        shard = RankShare.checked(rank, world_size)
        self._rank, self._world_size = shard.rank, shard.world_size
        self.start_epoch(epoch)

    @property
    def epoch(self) -> int:
        return self._order.epoch

    @property
    def remaining(self) -> int:
        """How many indices this rank has yet to issue in this epoch."""
        return self._share - self._issued

    def __len__(self) -> int:
        return self.remaining

    def __iter__(self) -> Iterator[int]:
        """Issue the rest of the epoch, one index at a time."""
        while self.remaining:
            yield self.take(1)[0]

    def take(self, n: int) -> list[int]:
        """Issue the next `n` indices, or as many as the epoch has left."""
        indices = self._peek(n)
        self._issued += len(indices)
        return indices

    def load_batch(self, dataset: Dataset[Item], n: int) -> list[Item]:
        """The items of `take(n)`. If any cannot be loaded, nothing is issued."""
        source, length = self._order.source, self._order.length
        if len(dataset) != length:
            raise InputError(
                f"The data set {source!r} has {len(dataset)} items, but the sampler was made for "
                f"{length}. Restore the data set, or make a new sampler."
            )
        items = []
        for index in self._peek(n):
            try:
                items.append(dataset[index])
            except LookupError as error:
                raise InputError(
                    f"The data set {source!r} lacks item {index}. Restore it and load again."
                ) from error
        self._issued += len(items)
        return items

    def commit(self, n: int) -> None:
        """Record that the oldest `n` issued and uncommitted indices have been consumed."""
        n = _whole_number("n", n)
        if n > (pending := self._issued - self._committed):
            raise InputError(
                f"Cannot commit {n} samples: only {pending} are issued and not yet committed. "
                "Commit the size of the batch you received."
            )
        self._committed += n

    def rewind(self) -> None:
        """Go back to the last commit, so that what was only issued is issued again."""
        self._issued = self._committed

    def start_epoch(self, epoch: int) -> None:
        """Go to the beginning of `epoch`, giving up whatever the current one has left."""
        order = dataclasses.replace(self._order, epoch=_whole_number("epoch", epoch))
        dropped = order.length % self._world_size if order.tail == "drop" else 0
        self._enter(order, Positions(0, order.length - dropped), committed=0)

    def state_dict(self) -> dict[str, Any]:
        """The committed position, as plain JSON values."""
        shard = RankShare(self._rank, self._world_size, self._committed)
        return SamplerState(self._order, self._positions, shard).to_json()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the epoch and position of `state`. A state that is refused changes nothing."""
        saved = SamplerState.from_json(state)
        ours = dataclasses.replace(self._order, epoch=saved.order.epoch)
        if differences := saved.order.differences(ours):
            raise InputError(
                f"The saved state does not match this sampler: {differences}. Make the sampler "
                "with the saved settings, or start a new one without loading."
            )
        deal = f"reshard(state, {self._rank}, {self._world_size})"
        if saved.shard is None:
            raise InputError(f"The sampler state is consolidated. Load {deal} instead.")
        if (saved.shard.rank, saved.shard.world_size) != (self._rank, self._world_size):
            raise InputError(
                f"The state is of rank {saved.shard.rank} of {saved.shard.world_size}, but this "
                f"sampler is rank {self._rank} of {self._world_size}. Pass every rank's state to "
                f"consolidate(), then load {deal}."
            )
        self._enter(saved.order, saved.positions, saved.shard.committed)

    def _enter(self, order: "Order", positions: Positions, committed: int) -> None:
        self._order = order
        self._positions = positions
        self._share = share(len(positions), self._rank, self._world_size)
        self._issued = self._committed = committed
        self._block: list[int] = []
        self._block_start = 0

    def _peek(self, n: int) -> list[int]:
        n = min(_whole_number("n", n), self.remaining)
        offset = self._issued - self._block_start
        if n and not 0 <= offset <= len(self._block) - n:
            self._fill_block(min(max(n, _BLOCK), self.remaining))
            offset = 0
        return self._block[offset : offset + n]

    def _fill_block(self, size: int) -> None:
        turns = np.arange(self._issued, self._issued + size, dtype=np.int64)
        indices = self._positions.at(turns * self._world_size + self._rank)
        if self._order.seed is not None:
            indices = permute(indices, self._order.length, self._order.seed, self._order.epoch)
        self._block, self._block_start = indices.tolist(), self._issued


def _whole_number(name: str, value: object, least: int = 0, most: int = _LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most}"
        raise InputError(f"{name} must be {bound}, not {value}.")
    return int(value)


@dataclasses.dataclass(frozen=True)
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
            seed = _whole_number("seed", seed, -(2**63), 2**64 - 1)
        return cls(
            source, _whole_number("length", length), seed, tail, _whole_number("epoch", epoch)
        )

    def differences(self, other: "Order") -> str:
        theirs = dataclasses.asdict(other)
        return ", ".join(
            f"{name} {value!r} against {theirs[name]!r}"
            for name, value in dataclasses.asdict(self).items()
            if value != theirs[name]
        )


@dataclasses.dataclass(frozen=True)
class RankShare:
    """One rank's place in a topology, and how much of its share it has consumed."""

    rank: int
    world_size: int
    committed: int

    @classmethod
    def checked(cls, rank: int, world_size: int, committed: int = 0) -> "RankShare":
        world_size = _whole_number("world_size", world_size, 1)
        rank = _whole_number("rank", rank, 0, world_size - 1)
        return cls(rank, world_size, _whole_number("committed", committed))


@dataclasses.dataclass(frozen=True)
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
        _whole_number(key, content[key], 1)
    order = Order.checked(*(content[field.name] for field in dataclasses.fields(Order)))
    least_stop = 0 if order.tail == "drop" else order.length
    stop = _whole_number("stop", content["stop"], least_stop, order.length)
    start = _whole_number("start", content["start"], 0, stop)

    size = stop - start
    for counts in content["deals"]:
        _whole_number("the width of a deal", len(counts), 1)
        size -= sum(
            _whole_number("a count in deals", count, 0, share(size, rank, len(counts)))
            for rank, count in enumerate(counts)
        )
    positions = Positions(start, stop, tuple(map(tuple, content["deals"])))

    shard = None
    if (saved := content["shard"]) is not None:
        shard = RankShare.checked(saved["rank"], saved["world_size"], saved["committed"])
        _whole_number("committed", shard.committed, 0, share(size, shard.rank, shard.world_size))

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
