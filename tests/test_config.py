import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight import InputError
from fastweight._config import Settings


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("time", "90s", 90),
        ("time", "1h30m", 5400),
        ("time", "2.5 min", 150),
        ("time", 45, 45),
        ("memory_budget", "2GiB", 2 * 2**30),
        ("memory_budget", "800 mb", 8e8),
        ("steps", "10_000", 10000),
        ("val", "a.txt", ("a.txt",)),
    ],
)
def test_values(name, text, value):
    assert getattr(Settings.parse({name: text}), name) == value


@pytest.mark.parametrize("text", ["", "0s", "-5s", "5x", "1h30", "s", "1.2.3s", "inf", True])
def test_malformed_durations(text):
    with pytest.raises(InputError, match="--time cannot be"):
        Settings.parse({"time": text})


@given(
    st.sampled_from(list(Settings.__dataclass_fields__)),
    st.text() | st.floats() | st.integers() | st.booleans() | st.lists(st.integers()),
)
def test_any_value_is_refused_by_name_or_parses_to_a_fixed_point(name, value):
    try:
        settings = Settings.parse({name: value})
    except InputError as error:
        message = str(error)
    else:
        message = None
    if message is None:
        assert name in ("time", "memory_budget") or Settings.parse(settings.given()) == settings
    else:
        assert name.replace("_", "-") in message
