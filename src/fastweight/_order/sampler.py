"""A sampler that can stop anywhere in an epoch and go on with any number of ranks."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from fastweight._errors import InputError
from fastweight._order.epoch_positions import Positions, share
from fastweight._order.permutation import permute
from fastweight._order.sampler_state import Order, RankShare, SamplerState, whole_number

Item = TypeVar("Item", covariant=True)

# Indices are worked out this many at a time, which spreads NumPy's cost per call over many batches.
_BLOCK = 2048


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
        n = whole_number("n", n)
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
        order = dataclasses.replace(self._order, epoch=whole_number("epoch", epoch))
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

    def _enter(self, order: Order, positions: Positions, committed: int) -> None:
        self._order = order
        self._positions = positions
        self._share = share(len(positions), self._rank, self._world_size)
        self._issued = self._committed = committed
        self._block: list[int] = []
        self._block_start = 0

    def _peek(self, n: int) -> list[int]:
        n = min(whole_number("n", n), self.remaining)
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
