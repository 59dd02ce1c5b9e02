import time

import pytest

from fastweight._train.clock import Clock


@pytest.mark.parametrize("steps", [[9], [9, 0.1], [0.1, 9], [0.1, 0.1, 0.1, 9]])
def test_one_stalled_step_does_not_swell_the_time_kept_for_evaluation(steps, monkeypatch):
    now = 0
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    clock = Clock(now, 0)
    for seconds in steps:
        with clock.timing("step"):
            now += seconds
    kept = clock.closing_seconds(evaluation_in_steps=50) - clock.closing_seconds(0)
    assert kept == pytest.approx(5 if len(steps) > 1 else 0)
