import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastweight._order.windows import PADDING, Windows, derive_seed


class Counting:
    def __init__(self, length):
        self.ids = np.arange(length)

    def __len__(self):
        return len(self.ids)

    def read(self, start, stop):
        return self.ids[start:stop]


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 9), st.integers(0, 9))
def test_each_token_is_a_target_once_after_the_token_before_it(length, size, seed, epoch):
    windows = Windows(Counting(length), size, seed)
    inputs, targets = windows.batch([(epoch, index) for index in range(len(windows))])
    real = targets != PADDING
    assert sorted(targets[real]) == list(range(length))
    assert ((inputs[real] + 1) % length == targets[real]).all()
    assert real.sum(1).tolist() == [windows.target_count(i) for i in range(len(windows))]


def test_the_cuts_move_each_epoch():
    windows = Windows(Counting(1000), 100, 0)
    assert len({windows.read(epoch, 0)[0] % 100 for epoch in range(6)}) > 3


def test_derived_seeds_never_change():
    assert derive_seed(0, 0) == 9077812382499248585
