"""The flags with which a corpus is read: those given now, and those that a run remembers."""

import dataclasses
import os
import shlex
from pathlib import Path
from typing import Any

from fastweight._config import Settings, flag
from fastweight._plan.run_file import DataRecord, RunFile
from fastweight._progress import log
from fastweight._storage.run_folder import find_run
from fastweight._text.read_options import FLAGS
from fastweight._text.source import STDIN
from fastweight._train.resolve import Intent

# Not the limit on tokens, which `--time` may have set.
_CARRIED_OVER = (*(name for name in FLAGS if name != "strict"), "val")


def given_flags(settings: Settings) -> dict[str, Any]:
    """As a run remembers them. It keeps a tokenizer itself, and `--strict` changes no text."""
    given = {k: v for k, v in settings.given("Data").items() if k not in ("tokenizer", "strict")}
    if settings.val is not None:
        given["val"] = tuple(x if x == STDIN else str(Path(x).absolute()) for x in settings.val)
    return given


def record_for(intent: Intent) -> DataRecord:
    """How to read the corpus that the command names."""
    settings, before = intent.request.settings, intent.stored.data or DataRecord()
    corpus = tuple(os.path.realpath(path) for path in intent.request.corpus if path != STDIN)
    given, remembered = given_flags(settings), before.flags.given()
    for name in ("include", "exclude", "val"):
        if name not in given and remembered.get(name):
            log.info("Reading with %s %s, as before.", flag(name), shlex.join(remembered[name]))
    flags = remembered | given
    if intent.origin is not None:
        flags |= _flags_of_origin(settings.init_from or "", corpus, flags)
    return dataclasses.replace(before, flags=Settings(**flags), corpus=corpus)


def _flags_of_origin(model: str, corpus: tuple[str, ...], own: dict[str, Any]) -> dict[str, Any]:
    """Flags that suit one corpus could misread another, so they are kept only for the same one."""
    if (run := find_run(model)) is None or (earlier := RunFile.read(run).data) is None:
        return {}
    kept = {
        name: value
        for name in _CARRIED_OVER
        if (value := getattr(earlier.flags, name))
        and name not in own
        and (name, value) != ("val", (STDIN,))
    }
    if kept and set(earlier.corpus).isdisjoint(corpus):
        log.warning(
            "%s was read with %s. Give that again if it suits this corpus too.",
            run.path,
            spell_flags(Settings(**kept)),
        )
        return {}
    if kept:
        log.info("Reading with %s, as %s did.", spell_flags(Settings(**kept)), run.path)
    return kept


def spell_flags(flags: Settings) -> str:
    words = []
    for name in _CARRIED_OVER:
        if value := getattr(flags, name):
            values = value if isinstance(value, tuple) else [value]
            words += [flag(name) if x is True else f"{flag(name)} {shlex.quote(x)}" for x in values]
    return " ".join(words)


def is_same_request(one: DataRecord, other: DataRecord) -> bool:
    """The same flags and paths, though the corpus may have moved to another place."""
    names, other_names = ({Path(path).name for path in each.corpus} for each in (one, other))
    return (
        (other_names == names or not other_names)
        and bool(one.flags.val) == bool(other.flags.val)
        and all((getattr(one.flags, x) or None) == (getattr(other.flags, x) or None) for x in FLAGS)
    )
