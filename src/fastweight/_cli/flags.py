"""Turns the table of settings into command-line flags."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from fastweight._cli.reading import PATH_OR_STDIN
from fastweight._config import FIELDS, GLOBS, PATHS, SWITCH, Settings, flag

Command = TypeVar("Command", bound=Callable[..., Any])

Corpus = Annotated[
    str, PATH_OR_STDIN, Parameter(help="Files and folders of text, or - for standard input.")
]
Out = Annotated[Path, Parameter(help="The run's folder.")]
Config = Annotated[Path | None, Parameter(help="A TOML file of settings. Flags beat it.")]

_COMMON = ("steps", "epochs", "time", "val", "include", "exclude", "base", "init_from", "device")
"""With --out, these fill the first screen of the help."""
_GROUPS = {
    name: Group(name, sort_key=order)
    for order, name in enumerate(("Common", "Data", "Model", "Update", "Run", "Axiom"))
}


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind = field.metadata["kind"]
    # Values stay text here, so that flags get the same checks and messages as TOML and Python.
    is_repeatable = kind in (PATHS, GLOBS, FIELDS)
    value_type: Any = bool if kind is SWITCH else list[str] if is_repeatable else str
    about = Parameter(
        name=flag(field.name),
        help=field.metadata["help"],
        group=_GROUPS["Common" if field.name in _COMMON else field.metadata["group"]],
        metavar=kind.placeholder,
        json_list=False,
        allow_leading_hyphen=field.name == "separator",  # As in "---".
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[value_type | None, about, PATH_OR_STDIN if kind is PATHS else None],
    )


def with_settings(
    groups: Collection[str] = _GROUPS, also: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replace a command's `**settings` with one flag for each setting of `groups`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        flags = [
            _parameter(field)
            for field in dataclasses.fields(Settings)
            if field.metadata["group"] in groups or field.name in also
        ]
        command.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        return command

    return decorate
