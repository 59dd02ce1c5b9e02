"""Start time, state size and cost per batch of the sampler, for a billion samples."""

import json
import random
import statistics
import time

import numpy as np

from fastweight.data import ResumableSampler, consolidate, reshard

BATCH = 16


def resumed(length, state, rank, world_size):
    sampler = ResumableSampler("benchmark", length, rank=rank, world_size=world_size, seed=0)
    if state is not None:
        sampler.load_state_dict(reshard(state, rank, world_size))
    return sampler


def advance(length, state, commits):
    """The consolidated state after each rank of a new topology has consumed its number."""
    states = []
    for rank, count in enumerate(commits):
        sampler = resumed(length, state, rank, len(commits))
        sampler.commit(len(sampler.take(count)))
        states.append(sampler.state_dict())
    return consolidate(states)


def median_seconds(work, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def costs(length, state):
    sampler = resumed(length, state, 0, 8)
    batches = 2048

    def steps():
        for _ in range(batches):
            sampler.commit(len(sampler.take(BATCH)))

    first_batch = median_seconds(lambda: resumed(length, state, 0, 8).take(BATCH), 21)
    return {
        "state_bytes": len(json.dumps(sampler.state_dict())),
        "first_batch_ms": first_batch * 1e3,
        "take_and_commit_us": median_seconds(steps, 5) / batches * 1e6,
    }


def measure(length=10**9, reshards=200, stored_length=10**7) -> dict:
    rng = random.Random(0)
    uneven, largest = None, 0
    for _ in range(reshards):
        commits = [rng.randrange(1000) for _ in range(rng.randint(1, 16))]
        uneven = advance(length, uneven, commits)
        largest = max(largest, len(json.dumps(uneven)))

    # The usual way: shuffle and hold the whole order. A billion would take 8 GB.
    stored = median_seconds(lambda: np.random.default_rng(0).permutation(stored_length), 3)
    return {
        "length": length,
        "batch": BATCH,
        "fresh": costs(length, None),
        "from_1024_ranks_in_step": costs(length, advance(length, None, [BATCH] * 1024)),
        "after_uneven_reshards": {
            "reshards": reshards,
            "largest_state_bytes": largest,
            **costs(length, uneven),
        },
        "stored_order": {"length": stored_length, "first_batch_ms": stored * 1e3},
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
