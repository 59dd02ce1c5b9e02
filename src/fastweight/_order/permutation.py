"""A keyed shuffle that gives the sample at any position without storing the order.

Saved sampler states depend on every detail here, so nothing may change without a new version.
It uses only SHAKE-256 and integer arithmetic, which no library upgrade can alter.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

PERMUTATION_VERSION = 1

_ROUNDS = 8
# A Feistel network over a few values reaches some orders far more often than others.
_LONGEST_SORTED = 4096


def permute(positions: NDArray[np.int64], length: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """The samples at `positions` in the shuffled order of `range(length)`."""
    name = f"fastweight-permutation:{PERMUTATION_VERSION}:{seed}:{epoch}"
    keys = np.frombuffer(hashlib.shake_256(name.encode()).digest(8 * _ROUNDS), dtype="<u8")
    if length <= _LONGEST_SORTED:
        # `_mix` is one-to-one, so there are no ties for the sorting algorithm to break.
        order = np.argsort(_mix(_mix(np.arange(length, dtype=np.uint64) ^ keys[0]) ^ keys[1]))
        return order[positions].astype(np.int64)

    samples = _feistel(positions.astype(np.uint64), length, keys)
    # Cycle walking: a value past the end goes through again, until it lands inside.
    while (outside := samples >= length).any():
        samples[outside] = _feistel(samples[outside], length, keys)
    return samples.astype(np.int64)


def _feistel(
    values: NDArray[np.uint64], length: int, keys: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    """Permute the cells of the smallest square that holds `length` of them."""
    side = np.uint64(math.isqrt(length - 1) + 1)
    left, right = np.divmod(values, side)
    for key in keys:
        # Multiply and shift scales 32 random bits to [0, side) without a division.
        total = left + ((_mix(right ^ key) >> 32) * side >> 32)
        left, right = right, np.where(total < side, total, total - side)
    return (left * side + right).astype(np.uint64, copy=False)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64: every bit in affects every bit out."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return (values ^ (values >> 31)).astype(np.uint64, copy=False)
