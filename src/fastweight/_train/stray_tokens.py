"""Random tokens among the inputs, for a text so short that it lacks much of its vocabulary.

The head is tied to the embedding, so an untrained token predicts itself. Without these, a sample
that once draws such a token goes on repeating it.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from fastweight._order.windows import derive_seed
from fastweight._plan.plan import Plan


def add_strays(
    inputs: npt.NDArray[np.int64], samples: Sequence[tuple[int, int]], plan: Plan
) -> None:
    """In place. They depend only on each window's epoch and index, and open no document."""
    for row, sample in zip(inputs, samples, strict=True):
        rng = np.random.default_rng(derive_seed("stray", plan.seed, *sample))
        strays, start = rng.integers(plan.shape.vocab_size, size=len(row)), plan.shape.start_token
        is_chosen = rng.random(len(row)) < plan.stray_share
        np.copyto(row, strays, where=is_chosen & (row != start) & (strays != start))
