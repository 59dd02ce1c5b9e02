"""Finds a mixer by its name: built in, registered by the program, or offered by a package.

A name is only ever looked up. Nothing that a stored model says is imported.
"""

import difflib
import re
from importlib import metadata
from typing import TYPE_CHECKING

from fastweight._config import MIXER_NAME
from fastweight._errors import InputError
from fastweight._model.mixers.built_in import KINDS
from fastweight._model.mixers.kinds import Factory, MixerKind
from fastweight._progress import log

if TYPE_CHECKING:
    from fastweight._model.mixers.user_kind import UserKind

ENTRY_POINT_GROUP = "fastweight.mixers"
_registered: dict[str, "UserKind"] = {}


def register_mixer(name: str, factory: Factory) -> None:
    """Make `name` available to `mixer=` and to stored models, in this process.

    `factory(d_model)` gives a module that maps `(x, state, resets)` to `(y, new state)`, as
    `TTTLayer` does. A state is a tensor or a tuple of them, batch first, and None at the start. A
    factory that has a `heads` keyword is also given the setting `heads`.
    """
    from fastweight._model.mixers.user_kind import UserKind

    if not isinstance(name, str) or not re.fullmatch(MIXER_NAME, name):
        raise InputError(f"{name!r} cannot name a mixer. Use letters, digits, '_', '.' and '-'.")
    if name in KINDS:
        raise InputError(f"The name {name!r} is kept for fastweight's own mixer. Choose another.")
    if not callable(factory) or (hasattr(factory, "forward") and not isinstance(factory, type)):
        raise InputError(
            f"The factory of the mixer {name!r} must be a class or a function that takes d_model, "
            f"not a value of type {type(factory).__name__}."
        )
    if name in _registered and _registered[name].factory is not factory:
        log.warning("The mixer %r was registered before. The new factory takes its place.", name)
    _registered[name] = UserKind(name, factory)


def find_mixer(name: str) -> MixerKind:
    if name not in KINDS and name not in _registered:
        _register_from_package(name)
    return KINDS.get(name) or _registered[name]


def _register_from_package(name: str) -> None:
    offered = metadata.entry_points(group=ENTRY_POINT_GROUP)
    entries = {entry.value: entry for entry in offered.select(name=name)}
    if not entries:
        raise _unknown(name, sorted({*KINDS, *_registered, *offered.names}))
    if len(entries) > 1:
        raise InputError(
            f"Several packages offer the mixer {name!r}: {' and '.join(sorted(entries))}. "
            "Uninstall all but one."
        )
    [entry] = entries.values()
    try:
        factory = entry.load()
    except Exception as error:
        raise InputError(
            f"The mixer {name!r} could not be loaded from {entry.value} "
            f"({type(error).__name__}: {error}). Repair or reinstall its package."
        ) from error
    register_mixer(name, factory)


def _unknown(name: str, known: list[str]) -> InputError:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known)}."
    return InputError(
        f"The mixer {name!r} is not registered. {hint} To provide it, install a package that has "
        f"it as an entry point in the group {ENTRY_POINT_GROUP}, or call "
        f"fastweight.nn.register_mixer({name!r}, factory) in your program first."
    )
