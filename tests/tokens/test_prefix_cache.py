import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastweight._tokens.prefix_cache import PrefixCache


def blocks_of(cache, ids):
    """The value records how it was reached."""
    walk = cache.walk(np.array(ids, np.int64), (), lambda value, block: (*value, tuple(block)))
    (cached, first), *later = walk
    return cached, later[-1][1] if later else first


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=12), st.integers(1, 9))
def test_a_value_does_not_depend_on_what_was_kept(edits, capacity):
    cache = PrefixCache(capacity, 2, 16)
    for length, changed in edits:
        ids = [int(at == changed) for at in range(length)]
        _, blocks = blocks_of(cache, ids)
        assert blocks == blocks_of(PrefixCache(1, 2, 16), ids)[1]
        assert [id for block in blocks for id in block] == ids[: length // 2 * 2]
        assert len(cache._values) <= capacity


def test_only_what_follows_a_change_is_computed_again():
    cache, ids = PrefixCache(9, 2, 16), list(range(55))
    assert blocks_of(cache, ids)[0] == 0
    assert blocks_of(cache, ids)[0] == 54
    assert blocks_of(cache, [*ids[:40], -1, *ids[41:]])[0] == 32
