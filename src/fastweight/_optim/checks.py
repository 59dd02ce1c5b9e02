"""Refuse impossible settings and states with a message that names them."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from fastweight._errors import InputError


def check_number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> None:
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and math.isfinite(number := float(value))
        and (at_least is None or number >= at_least)
        and (above is None or number > above)
        and (at_most is None or number <= at_most)
        and (below is None or number < below)
    ):
        return
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = [f"{words} {bound}" for words, bound in bounds.items() if bound is not None]
    raise InputError(f"{name} must be {' and '.join(['a finite number', *wanted])}, not {value!r}.")


def check_count(name: str, value: Any, *, at_least: int = 0) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < at_least:
        raise InputError(f"{name} must be a whole number of at least {at_least}, not {value!r}.")


def check_state(state: Any, expected: Mapping[str, Any]) -> None:
    """Check that `state` has the format, version and keys of the current state `expected`."""
    kind = expected["format"]
    if not isinstance(state, Mapping) or state.get("format") != kind:
        raise InputError(f"This is not a {kind} state. Pass what was saved from one.")
    if state.get("version") != expected["version"]:
        raise InputError(
            f"This {kind} state has format version {state.get('version')!r}, but this release "
            f"reads version {expected['version']}. Upgrade fastweight."
        )
    if missing := sorted(expected.keys() - state.keys()):
        raise InputError(f"This {kind} state lacks {', '.join(missing)}. Restore it from a copy.")
