import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fastweight._errors import InputError
from fastweight._order.permutation import permute
from fastweight.data import ResumableSampler, consolidate, reshard

FIXTURES = Path(__file__).parents[1] / "fixtures" / "sampler-v1"


def through_json(state):
    return json.loads(json.dumps(state))


def topology(length, world_size, state=None, **options):
    samplers = [
        ResumableSampler("books", length, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    if state is not None:
        for rank, sampler in enumerate(samplers):
            sampler.load_state_dict(through_json(reshard(state, rank, world_size)))
    return samplers


def states_of(samplers):
    return [through_json(sampler.state_dict()) for sampler in samplers]


def consume(sampler, n):
    indices = sampler.take(n)
    sampler.commit(len(indices))
    return indices


@settings(max_examples=120)
@given(
    length=st.integers(0, 200) | st.integers(4090, 4200),
    seed=st.none() | st.integers(0, 1000),
    epoch=st.integers(0, 3),
    tail=st.sampled_from(["uneven", "drop"]),
    world_sizes=st.lists(st.integers(1, 7), min_size=1, max_size=10),
    rng=st.randoms(use_true_random=True),
)
def test_agrees_with_a_model_that_stores_the_order(length, seed, epoch, tail, world_sizes, rng):
    order = np.arange(length)
    order = (order if seed is None else permute(order, length, seed, epoch)).tolist()
    if tail == "drop":
        order = order[: length - length % world_sizes[0]]
    left, consumed, state = order, [], None

    for world_size in world_sizes:
        samplers = topology(length, world_size, state, seed=seed, epoch=epoch, tail=tail)
        for rank, sampler in enumerate(samplers):
            share = left[rank::world_size]
            for _ in range(rng.randrange(3)):
                prefetched = sampler.take(rng.choice([0, 1, 3, 8, length // 9]))
                assert prefetched == share[: len(prefetched)]
                assert sampler.remaining == len(share) - len(prefetched)
                used = rng.randint(0, len(prefetched))
                sampler.commit(used)
                consumed += share[:used]
                share = share[used:]
                if rng.random() < 0.5:
                    sampler.rewind()
                else:
                    sampler.load_state_dict(through_json(sampler.state_dict()))
            assert sampler.take(length) == share
        states = states_of(samplers + rng.choices(samplers, k=2))
        rng.shuffle(states)
        state = consolidate(states)
        gone = set(consumed)
        left = [index for index in left if index not in gone]

    (last,) = topology(length, 1, state, seed=seed, tail=tail)
    assert last.epoch == epoch
    rest = list(last)
    assert rest == left
    assert sorted(consumed + rest) == sorted(order)


def test_data_loader_workers_prefetch_but_each_sample_is_consumed_once():
    dataset = list(range(101))
    left = list(ResumableSampler("books", 101, seed=3))
    state, seen = None, []
    for batches_per_rank in ([3, 1], [0, 2, 4], [99]):
        world_size = len(batches_per_rank)
        samplers = topology(101, world_size, state, seed=3)
        for rank, (sampler, batches) in enumerate(zip(samplers, batches_per_rank, strict=True)):
            share, mine = left[rank::world_size], []
            loader = DataLoader(dataset, batch_size=4, sampler=sampler, num_workers=2)
            for batch, _ in zip(loader, range(batches), strict=False):
                mine += batch.tolist()
                sampler.commit(len(batch))
            assert mine == share[: 4 * batches]
            assert sampler.remaining <= max(0, len(share) - len(mine) - 16)
            seen += mine
        left = [index for index in left if index not in seen]
        state = consolidate(states_of(samplers))
    assert sorted(seen) == dataset


def test_the_loop_in_the_manual_commits_every_sample():
    page = (Path(__file__).parents[2] / "docs" / "library.md").read_text(encoding="utf-8")
    loop = page.split("```python")[1].split("```")[0].replace("num_workers=4", "num_workers=0")
    names = {"dataset": [(n, -n) for n in range(40)], "rank": 0, "world_size": 1, "saved": None}
    names["train_on"] = lambda *batch: None
    exec(loop, names)
    assert names["saved"]["shard"]["committed"] == 40


def test_small_batches_agree_with_one_large_one():
    whole, pieces = (ResumableSampler("books", 9000, seed=1) for _ in range(2))
    assert [index for _ in range(700) for index in pieces.take(13)] == whole.take(9000)


def test_epochs_start_explicitly_and_drop_by_the_current_world_size():
    state = consolidate(states_of(topology(11, 2, seed=0, tail="drop")))
    samplers = topology(11, 4, state, seed=0, tail="drop")
    assert [len(list(sampler)) for sampler in samplers] == [3, 3, 2, 2]
    assert [sampler.take(1) for sampler in samplers] == [[]] * 4
    for sampler in samplers:
        sampler.start_epoch(1)
    expected = ResumableSampler("books", 11, seed=0, epoch=1).take(8)
    assert [list(sampler) for sampler in samplers] == [expected[rank::4] for rank in range(4)]


def test_cannot_commit_more_than_was_issued():
    sampler = ResumableSampler("books", 10)
    sampler.take(3)
    sampler.commit(2)
    with pytest.raises(InputError, match="only 1 are issued"):
        sampler.commit(2)
    with pytest.raises(InputError, match="at least 0"):
        sampler.commit(-1)
    sampler.rewind()
    assert sampler.take(2) == [2, 3]


@pytest.mark.parametrize(
    ("dataset", "message"), [("abcd", "has 4 items"), ({0: "a", 1: "b", 9: "c"}, "lacks item 2")]
)
def test_a_failed_load_leaves_the_position_alone(dataset, message):
    sampler = ResumableSampler("books", 3)
    assert sampler.load_batch("abc", 1) == ["a"]
    with pytest.raises(InputError, match=message):
        sampler.load_batch(dataset, 2)
    assert sampler.load_batch("abc", 5) == ["b", "c"]


@pytest.mark.parametrize(
    "bad",
    [
        {"source": ""},
        {"length": -1},
        {"length": 2.0},
        {"rank": 1},
        {"world_size": 0},
        {"epoch": -1},
        {"seed": True},
        {"tail": "pad"},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=f"^{next(iter(bad))} must"):
        ResumableSampler(**{"source": "books", "length": 5, **bad})


def test_numpy_integers_give_a_json_state():
    sampler = ResumableSampler("books", np.int64(5), seed=np.uint32(1), rank=np.int8(0))
    sampler.commit(np.int64(len(sampler.take(np.int64(2)))))
    assert through_json(sampler.state_dict())["shard"]["committed"] == 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"source": "code"}, "source 'code' against 'books'"),
        ({"length": 11}, "length 11 against 10"),
        ({"seed": 1}, "seed 1 against None"),
        ({"tail": "drop"}, "tail 'drop' against 'uneven'"),
        ({"world_size": 2}, r"consolidate\(\), then load reshard\(state, 0, 1\)"),
    ],
)
def test_the_state_of_another_sampler_is_refused(other, message):
    sampler = ResumableSampler("books", 10)
    sampler.take(4)
    state = ResumableSampler(**{"source": "books", "length": 10, **other}).state_dict()
    with pytest.raises(InputError, match=message):
        sampler.load_state_dict(state)
    assert sampler.take(1) == [4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a sampler state"),
        ({"version": 2}, "Upgrade"),
        ({"permutation": 2}, "Upgrade"),
        ({"version": "1"}, "version must"),
        ({"start": 11}, "start must"),
        ({"stop": 9}, "stop must"),
        ({"deals": [[0, 6]]}, "count in deals"),
        ({"deals": [[]]}, "width of a deal"),
        ({"deals": [3]}, "damaged"),
        ({"shard": {"rank": 0, "world_size": 1, "committed": 11}}, "committed must"),
        ({"shard": {"rank": 0}}, "'world_size' is missing"),
        ({"shard": None}, r"Load reshard\(state, 0, 1\)"),
        ({"extra": 1}, "unknown keys"),
    ],
)
def test_state_is_validated(change, message):
    sampler = ResumableSampler("books", 10)
    with pytest.raises(InputError, match=message):
        sampler.load_state_dict(sampler.state_dict() | change)


def test_consolidate_and_reshard_refuse_states_that_do_not_belong_together():
    samplers = topology(10, 2)
    zero, one = states_of(samplers)
    consume(samplers[1], 2)
    later = samplers[1].state_dict()
    joined = consolidate([zero, later])
    for states, message in [
        ([], "no sampler states"),
        ([zero, zero], "rank 1 is missing"),
        ([zero, one, later], "rank 1 conflict"),
        ([zero, reshard(joined, 1, 2)], "overlap"),
        ([zero, *states_of(topology(10, 3))[1:]], "overlap"),
        ([zero, one | {"source": "code"}], "source"),
        ([zero, one | {"epoch": 1}], "epoch 0 against 1"),
        ([zero, one | {"tail": "drop"}], "tail"),
        ([joined], "already consolidated"),
    ]:
        with pytest.raises(InputError, match=message):
            consolidate(states)
    with pytest.raises(InputError, match=r"consolidate\(\) first"):
        reshard(zero, 0, 3)
    with pytest.raises(InputError, match="rank must be at most 2"):
        reshard(joined, 3, 3)


def test_state_does_not_grow_with_ranks_in_step():
    state, total = None, 0
    for world_size in (512, 3, 100):
        samplers = topology(10**9, world_size, state)
        for rank, sampler in enumerate(samplers):
            consume(sampler, len(range(rank, 1000, world_size)))
        state, total = consolidate(states_of(samplers)), total + 1000
        assert (state["start"], state["deals"]) == (total, [])


def test_state_stays_small_through_many_uneven_reshards():
    rng, state = random.Random(0), None
    for _ in range(200):
        samplers = topology(10**9, rng.randint(1, 8), state)
        for sampler in samplers:
            consume(sampler, rng.randrange(500))
        state = consolidate(states_of(samplers))
        assert len(json.dumps(state)) < 1000


def test_one_rank_may_be_half_a_billion_samples_ahead():
    slow, fast = states_of(topology(10**9, 2))
    fast["shard"]["committed"] = 10**9 // 2
    (sampler,) = topology(10**9, 1, consolidate([slow, fast]))
    assert (sampler.remaining, sampler.take(3)) == (10**9 // 2, [0, 2, 4])


def test_version_1_fixtures_load():
    sampler = ResumableSampler("fixture", 20, rank=1, world_size=2, seed=7, tail="drop")
    sampler.load_state_dict(json.loads((FIXTURES / "rank.json").read_text()))
    assert (sampler.epoch, list(sampler)) == (2, [3, 16, 8, 17])
    sampler.load_state_dict(reshard(json.loads((FIXTURES / "consolidated.json").read_text()), 1, 2))
    assert list(sampler)[1:] == [3, 16, 8, 17]


def test_does_not_import_torch():
    code = "import sys, fastweight.data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
