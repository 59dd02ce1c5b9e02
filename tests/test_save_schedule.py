import time

import pytest

from fastweight._save_schedule import SaveSchedule


def waits(durations, monkeypatch):
    """The seconds of work before each save, if the saves take so long."""
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    schedule = SaveSchedule()
    for duration in durations:
        started = now
        while not schedule.is_due():
            now += 1
        yield now - started
        with schedule.saving():
            now += duration


@pytest.mark.parametrize(
    ("durations", "expected"),
    [
        ([0] * 7, [2, 2, 4, 8, 16, 30, 30]),
        ([0] * 6 + [5, 0, 0], [2, 2, 4, 8, 16, 30, 30, 30, 30]),
        ([5] * 7, [2, 7, 19, 43, 91, 120, 120]),
        ([60] * 6, [2, 62, 184, 428, 600, 600]),
    ],
    ids=["quick", "one stall", "slow", "very slow"],
)
def test_the_wait_grows_from_two_seconds_to_its_cap(durations, expected, monkeypatch):
    assert list(waits(durations, monkeypatch)) == expected
