"""Carrying the flags with which a corpus was read over to a run that goes on from that one."""

import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastweight._config import Settings, flag
from fastweight._plan.run_file import RunFile
from fastweight._progress import log
from fastweight._storage.run_folder import find_run
from fastweight._text.read_options import FLAGS
from fastweight._text.source import STDIN

# Not the limit on tokens, which `--time` may have set.
_CARRIED_OVER = (*(name for name in FLAGS if name != "strict"), "val")


def corpus_paths(paths: Sequence[str | Path]) -> list[str]:
    return [os.path.realpath(path) for path in paths if path != STDIN]


def spell_data_flags(data: Mapping[str, Any]) -> str:
    words = []
    for name in filter(data.get, _CARRIED_OVER):
        values = data[name] if isinstance(data[name], list | tuple) else [data[name]]
        words += [flag(name) if x is True else f"{flag(name)} {shlex.quote(x)}" for x in values]
    return " ".join(words)


def with_data_flags_of(
    model: str, paths: Sequence[str | Path], settings: Settings, stored: RunFile
) -> Settings:
    """Flags that suit one corpus could misread another, so they are kept only for the same one."""
    if (run := find_run(model)) is None or not paths:
        return settings
    earlier, own = RunFile.read(run).data, settings.given() | stored.data
    kept: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name in _CARRIED_OVER
        if (value := earlier.get(name)) and name not in own and (name, value) != ("val", [STDIN])
    }
    if not kept:
        return settings
    if set(earlier.get("corpus", ())).isdisjoint(corpus_paths(paths)):
        log.warning(
            "%s was read with %s. Give that again if it suits this corpus too.",
            run.path,
            spell_data_flags(kept),
        )
        return settings
    log.info("Reading with %s, as %s did.", spell_data_flags(kept), run.path)
    return dataclasses.replace(settings, **kept)
