"""The fuzzer's starting inputs, and each input with which it has found a fault."""

import pytest

from support.fuzz_targets import FIXTURES, TARGETS

FINDINGS = sorted(FIXTURES.glob("fuzz-findings/*/*"))
IS_ACCEPTED = {"huge-pax-length": False, "speed-without-seconds": True}


@pytest.mark.parametrize("name", TARGETS)
def test_some_starting_inputs_are_accepted_and_none_crashes(name):
    target = TARGETS[name]
    assert any([target(data) for data in target.starting_inputs()])  # noqa: C419


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_what_once_crashed_is_now_read_or_refused(path):
    assert TARGETS[path.parent.name](path.read_bytes()) is IS_ACCEPTED[path.name]
