import hashlib
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight._order.permutation import permute


def order(length, seed, epoch=0, first=None):
    return permute(np.arange(first or length), length, seed, epoch).tolist()


def reference(length, seed, epoch, positions):
    """The shuffle's definition, in Python's own integers."""
    digest = hashlib.shake_256(f"fastweight-permutation:1:{seed}:{epoch}".encode()).digest(64)
    keys = [int.from_bytes(digest[i : i + 8], "little") for i in range(0, 64, 8)]

    def mix(x):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ x >> shift) * factor % 2**64
        return x ^ x >> 31

    if length <= 4096:
        ranked = sorted(range(length), key=lambda i: mix(mix(i ^ keys[0]) ^ keys[1]))
        return [ranked[position] for position in positions]
    side = math.isqrt(length - 1) + 1

    def walk(x):
        left, right = divmod(x, side)
        for key in keys:
            left, right = right, (left + (mix(right ^ key) >> 32) * side // 2**32) % side
        x = left * side + right
        return x if x < length else walk(x)

    return [walk(position) for position in positions]


@pytest.mark.parametrize(
    ("length", "seed", "epoch", "expected"),
    [
        (10, 0, 0, [8, 9, 7, 3, 1]),
        (10, 0, 1, [9, 2, 0, 3, 8]),
        (4096, 1, 0, [1490, 3639, 3289, 375, 215]),
        (4097, 1, 0, [1740, 3730, 2658, 3318, 1247]),
        (10**9, 42, 3, [863262913, 78039503, 28060531, 903254174, 118477393]),
        (2**62, -1, 0, [3483597404741758202, 2259943056704076614]),
    ],
)
def test_version_1_is_pinned(length, seed, epoch, expected):
    assert order(length, seed, epoch, len(expected)) == expected
    assert reference(length, seed, epoch, range(len(expected))) == expected


@given(st.integers(1, 64) | st.integers(4000, 9000), st.integers(0, 2**64 - 1), st.integers(0, 99))
def test_is_the_documented_permutation(length, seed, epoch):
    samples = order(length, seed, epoch)
    assert sorted(samples) == list(range(length))
    assert samples[::37] == reference(length, seed, epoch, range(0, length, 37))


def assert_uniform(counts):
    counts = np.asarray(counts)
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    freedom = counts.size - 1
    assert chi_square < freedom + 6 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_every_order_of_a_tiny_data_set_is_equally_likely(length):
    counts = Counter(tuple(order(length, 0, epoch)) for epoch in range(3000))
    assert len(counts) == math.factorial(length)
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("length", [4097, 10**9])
@pytest.mark.parametrize("distance", [1, 65])
def test_nearby_positions_get_unrelated_samples(length, distance):
    sixteenths = np.array([order(length, seed, first=1000) for seed in range(20)]) * 16 // length
    pairs = sixteenths[:, :-distance] * 16 + sixteenths[:, distance:]
    assert_uniform(np.bincount(pairs.ravel(), minlength=256))
