"""The flags that several commands have: those of reading with a model, and the settings."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from cyclopts import CycloptsError, Group, Parameter

from fastweight._cli.terminal import terminal_progress
from fastweight._config import FIELDS, GLOBS, PATHS, SWITCH, Settings, flag, require_base_packages
from fastweight._progress import Progress

if TYPE_CHECKING:
    from fastweight._api.model import Model

Command = TypeVar("Command", bound=Callable[..., Any])


class UnknownFlagError(CycloptsError):
    """Its message is the flag."""


def _refuse_flags(_: object, value: str | Sequence[str] | None) -> None:
    """To let "-" through, the parser has to be told to take unknown flags for paths too."""
    for path in [value] if isinstance(value, str) else value or ():
        if path.startswith("-") and path != "-" and not os.path.exists(path):
            raise UnknownFlagError(msg=path)


_MODEL, _READING = Group("Model", sort_key=0), Group("Reading files", sort_key=1)
PATH_OR_STDIN = Parameter(allow_leading_hyphen=True, validator=_refuse_flags)
InputPath = Annotated[str, PATH_OR_STDIN, Parameter(required=True)]
# A value such as "[abc]*" is not a JSON list.
Repeatable = Annotated[tuple[str, ...], Parameter(json_list=False, show_default=False)]
SidecarTokenizer = Annotated[
    Path | None,
    Parameter(
        group=Group("Axiom", sort_key=2),
        help="For a .bin file, a tokenizer.json in place of the one that its sidecar names.",
    ),
]
Context = Annotated[Repeatable, Parameter(consume_multiple=1)]
MinConfidence = Annotated[
    float | None,
    Parameter(help="Suggest only what is at least this likely. 0 always gives a whole line."),
]
Base = Annotated[
    str | None,
    Parameter(help="Also suggest with this pretrained model, such as HuggingFaceTB/SmolLM2-135M."),
]


def checked_base(name: str | None) -> str | None:
    if name is not None:
        require_base_packages()
    return Settings.parse({"base": name}).base


@Parameter(name="*", group=_READING)
@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingFlags:
    include: Repeatable = ()
    """In folders, read only the files that match this glob. May be repeated."""
    exclude: Repeatable = ()
    """In folders, leave out the files that match this glob. May be repeated."""
    as_text: Repeatable = ()
    """Read the files that match this glob as plain text, whatever their format. May be repeated."""
    text_field: Repeatable = ()
    """The field or column that holds the text of a record. Repeat it to join several."""
    separator: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """In plain text, a line that is only this ends a document."""
    encoding: str | None = None
    """The files' encoding, if it should not be detected."""
    raw: bool = False
    """Keep CRLF and CR line ends, as an Axiom model does anyway."""
    strict: bool = False
    """Stop at a file or record that cannot be read, rather than list it and go on."""

    def keywords(self) -> Any:
        """Those that were given, for the model may have defaults of its own."""
        return {
            name: value for name, value in dataclasses.asdict(self).items() if value is not False
        }


@Parameter(name="*", group=_READING)
@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextFlags(ReadingFlags):
    keep_secrets: bool = False
    """Read files such as .env, and leave keys, tokens and passwords in the text."""


@Parameter(name="*", group=_MODEL)
@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadingFlags:
    recall: Literal["corpus", "document"] | None = None
    """document leaves the corpus out, and corpus insists on it. The default is all there is."""
    device: str = "auto"
    """Such as cpu or cuda:1."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """For reading text. auto is bf16 on a GPU that has it, or else fp32 with a base quantised."""
    tokenizer: SidecarTokenizer = None

    def load(
        self, path: Path, progress: Progress | None = None, *, only_scores: bool = False
    ) -> "Model":
        from fastweight._api.model import Model
        from fastweight._storage.model_paths import open_model, with_recall
        from fastweight._storage.run_folder import find_run

        stored = with_recall(open_model(path, self.tokenizer), path, self.recall)
        progress = progress or terminal_progress()
        return Model(
            stored,
            self.device,
            precision=self.precision,
            run=find_run(path),
            progress=progress,
            only_scores=only_scores,
        )


@Parameter(name="*", group=_MODEL)
@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(LoadingFlags):
    adapt: bool = False
    """Learn from the text already read, in a copy of the model."""
    adapt_rate: float | None = None
    """Adapt at this rate, rather than at one chosen on the run's validation text."""

    @property
    def adaptation(self) -> bool | float:
        return self.adapt if self.adapt_rate is None else self.adapt_rate


DEFAULT_READING, DEFAULT_CONTEXT = ReadingFlags(), ContextFlags()
DEFAULT_LOADING, DEFAULT_MODEL = LoadingFlags(), ModelFlags()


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
