import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastweight._errors import InputError
from fastweight.optim import clip_by_norm, clip_by_value, gradient_norm

GRADIENTS = st.lists(st.lists(st.floats(-64, 64, width=16), max_size=6), min_size=1, max_size=4)
LIMITS = st.floats(0.25, 128, width=16)


def with_gradients(rows, dtype=torch.float32):
    parameters = [torch.zeros(len(row), dtype=dtype, requires_grad=True) for row in rows]
    for parameter, row in zip(parameters, rows, strict=True):
        parameter.grad = torch.tensor(row, dtype=dtype)
    return parameters


def flat(parameters):
    return torch.cat([parameter.grad for parameter in parameters]).numpy()


@given(GRADIENTS, LIMITS)
def test_clipping_by_norm_follows_the_formula(rows, limit):
    parameters, before = with_gradients(rows), np.concatenate(rows)
    norm = np.linalg.norm(before)
    assert gradient_norm(iter(parameters)).item() == pytest.approx(norm)
    assert clip_by_norm(iter(parameters), limit).item() == pytest.approx(norm)
    if norm <= limit:
        np.testing.assert_array_equal(flat(parameters), before)
    else:
        # NumPy's default tolerance is for float64, and the norm and the product are float32.
        np.testing.assert_allclose(flat(parameters), before * limit / (norm + 1e-6), rtol=1e-5)


@given(GRADIENTS, LIMITS)
def test_clipping_by_value_matches_numpy(rows, limit):
    parameters, before = with_gradients(rows), np.concatenate(rows)
    assert clip_by_value(iter(parameters), limit) == (abs(before) > limit).sum()
    np.testing.assert_array_equal(flat(parameters), before.clip(-limit, limit))


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_non_finite_entries_are_not_hidden(bad):
    parameters = with_gradients([[bad, 5.0], [0.5]])
    assert not clip_by_norm(parameters, 1).isfinite()
    np.testing.assert_array_equal(flat(parameters), [bad, 5, 0.5])
    assert clip_by_value(parameters, 1) == 1
    np.testing.assert_array_equal(flat(parameters), [bad, 1, 0.5])


def test_the_norm_of_a_float16_gradient_does_not_overflow():
    (parameter,) = with_gradients([[48000.0, 64000.0]], torch.float16)
    assert gradient_norm(parameter).item() == pytest.approx(80000)


@pytest.mark.parametrize("clip", [clip_by_norm, clip_by_value])
def test_no_gradients_count_as_zero_and_bad_limits_are_refused(clip):
    parameters = [torch.ones(2, requires_grad=True)]
    assert clip(parameters, 1) == 0
    with pytest.raises(InputError, match="above 0"):
        clip(parameters, 0)
