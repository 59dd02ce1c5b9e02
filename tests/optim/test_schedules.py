import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastweight._errors import InputError
from fastweight.optim import constant, cosine, linear_warmup, step_decay, warmup_hold_decay


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (constant(3), {0: 3, 1e9: 3}),
        (linear_warmup(1, 5, 4), {0: 1, 0.5: 1.5, 3: 4, 4: 5, 99: 5}),
        (linear_warmup(1, 5, 0), {0: 5}),
        (cosine(8, 4, 10, warmup=4), {0: 2, 3: 8, 3.5: 8, 4: 8, 6: 7, 7: 6, 10: 4, 99: 4}),
        (step_decay(8, 0.5, 3, warmup=2), {0: 4, 1: 8, 4.9: 8, 5: 4, 8: 2, 1e9: 0}),
        (warmup_hold_decay(9, 10, 3, 4, 1), {0: 3, 2: 9, 6: 9, 7: 7, 9.5: 2, 10: 1, 99: 1}),
        (warmup_hold_decay(9, 10, 0, 0), {0: 9, 9.9: 9, 10: 0}),
        (warmup_hold_decay(1, 0.3, 0.1, 0.2), {0.2: 0.5}),
    ],
)
def test_rates_worked_out_on_paper(schedule, rates):
    assert {step: schedule(step) for step in rates} == pytest.approx(rates)


def test_cosine_matches_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50, eta_min=0.01)
    for step in range(51):
        assert cosine(0.3, 0.01, 50)(step) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


@given(st.integers(0, 20), st.integers(1, 20))
def test_rates_rise_then_fall_and_no_step_is_wasted(warmup, rest):
    steps = warmup + rest
    for schedule in (
        cosine(1, 0, steps, warmup),
        step_decay(1, 0.5, 3, warmup),
        warmup_hold_decay(1, steps, warmup, rest),
    ):
        rates = [schedule(half / 2) for half in range(2 * steps)]
        rising, falling = rates[: 2 * warmup + 1], rates[2 * warmup :]
        assert rising == sorted(rising)
        assert falling == sorted(falling, reverse=True)
        assert 0 < min(rates) <= max(rates) == 1


@pytest.mark.parametrize(
    ("factory", "settings", "culprit"),
    [
        (constant, [-1], "rate"),
        (constant, [math.nan], "rate"),
        (constant, ["0.1"], "rate"),
        (linear_warmup, [0, 1, -1], "warmup"),
        (cosine, [1, 2, 10], "minimum"),
        (cosine, [1, 0, 0], "steps"),
        (cosine, [1, 0, 10, 10], "warmup"),
        (step_decay, [1, 1.5, 10], "factor"),
        (step_decay, [1, 0.5, 0], "interval"),
        (warmup_hold_decay, [1, 10, 5, 6], r"warmup \+ decay"),
    ],
)
def test_impossible_settings_are_named(factory, settings, culprit):
    with pytest.raises(InputError, match=f"^{culprit} must be"):
        factory(*settings)
