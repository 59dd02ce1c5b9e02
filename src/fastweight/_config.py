"""The settings of `train`. One table serves the flags, the TOML file and the Python arguments."""

import dataclasses
import difflib
import math
import numbers
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from fastweight._errors import InputError
from fastweight._files import expand_home

LENGTHS = ("steps", "epochs", "time")
MIXER_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
HUB_NAME = r"(\w[\w.-]*/)?\w[\w.-]*"
_SET_BY_BASE = ("arch", "d_model", "layers", "mixer", "heads", "tokenizer", "vocab_size", "dropout")
# Rates and limits reach torch as float32, after some multiplying.
_LARGEST = 1e30


@dataclasses.dataclass(frozen=True)
class Kind:
    """What a setting accepts. `parse` takes a value or its text, and raises ValueError."""

    expected: str
    placeholder: str
    parse: Callable[[Any], Any]


def _require(condition: bool, value: Any) -> Any:
    if not condition:
        raise ValueError(value)
    return value


class _TooLargeError(ValueError):
    """Carries the most that the setting takes."""


def _at_most(most: float, number: float) -> Any:
    if number > most:
        raise _TooLargeError(most)
    return number


def _count(least: int, most: int = 2**63 - 1) -> Kind:
    def parse(value: Any) -> int:
        number = int(str(value))
        return _at_most(most, _require(least <= number, number))

    return Kind(f"a whole number of at least {least}", "N", parse)


def _number(expected: str, allowed: Callable[[float], bool]) -> Kind:
    def parse(value: Any) -> float:
        number = float(str(value))
        return _at_most(_LARGEST, _require(math.isfinite(number) and allowed(number), number))

    return Kind(expected, "X", parse)


def _quantity(expected: str, placeholder: str, units: Mapping[str, int]) -> Kind:
    def parse(value: Any) -> float:
        text, term = str(value).lower().replace(" ", ""), r"(\d+(?:\.\d*)?|\.\d+)([a-z]*)"
        terms = re.findall(term, text)
        _require("".join(map("".join, terms)) == text, text)
        _require(all(unit in units and (unit or len(terms) == 1) for _, unit in terms), text)
        total = sum(float(number) * units[unit] for number, unit in terms)
        return _require(0 < total < math.inf, total)

    return Kind(expected, placeholder, parse)


def _choice(*names: str) -> Kind:
    expected = f"{', '.join(names[:-1])} or {names[-1]}"
    return Kind(expected, "NAME", lambda value: _require(value in names, value))


def _text(value: Any) -> str:
    return os.fspath(_require(isinstance(value, str | os.PathLike) and value != "", value))


def _path(value: Any) -> str:
    return expand_home(_text(value))


def _model_name(value: Any) -> str:
    """A folder gets its absolute path, by which it is told from a name on Hugging Face."""
    name = _path(value)
    is_folder = os.path.exists(name) or not re.fullmatch(HUB_NAME, name)
    return os.path.abspath(name) if is_folder else name


def _pattern(value: Any) -> str:
    parts = value if isinstance(value, list | tuple) else [value]
    _require(all(isinstance(part, str) for part in parts), value)
    names = [name.strip() for name in ",".join(parts).split(",")]
    return _require(all(re.fullmatch(MIXER_NAME, name) for name in names), ",".join(names))


def _several(parse: Callable[[Any], str]) -> Callable[[Any], tuple[str, ...]]:
    return lambda value: tuple(map(parse, value if isinstance(value, list | tuple) else [value]))


def _field_names(value: Any) -> str | tuple[str, ...]:
    """One name is kept as a string, as runs have always stored it."""
    names = _several(_text)(value)
    return _require(bool(names), names[0] if len(names) == 1 else names)


SWITCH = Kind("true or false", "", lambda value: _require(isinstance(value, bool), value))
PATHS = Kind("one or more paths", "PATH", _several(_path))
GLOBS = Kind("one or more patterns", "GLOB", _several(_text))
FIELDS = Kind("one or more names", "NAME", _field_names)
_PATH = Kind("a path", "PATH", _path)
_NAME = Kind("a name", "NAME", _text)
_LINE = Kind("the text of a line", "TEXT", _text)
_MODEL = Kind("a Hugging Face name or a folder", "MODEL", _model_name)
_MIXERS = Kind(
    "registered names with commas between, such as delta,attention", "NAME[,NAME...]", _pattern
)
_POSITIVE = _number("a number above 0", lambda x: x > 0)
_NOT_NEGATIVE = _number("a number of at least 0", lambda x: x >= 0)
_SHARE = _number("a number from 0 to below 1", lambda x: 0 <= x < 1)
_DURATION = _quantity(
    "a duration such as 90s, 5m or 1h30m",
    "DURATION",
    {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400},
)
_SIZE = _quantity(
    "a size such as 800MB or 2GiB",
    "SIZE",
    {"": 1, "b": 1}
    | {
        letter + suffix: base**power
        for power, letter in enumerate("kmgt", start=1)
        for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
    },
)


def _setting(group: str, kind: Kind, help: str) -> Any:
    return dataclasses.field(default=None, metadata={"group": group, "kind": kind, "help": help})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. None leaves the choice to the stored run, or else to the rules."""

    # fmt: off
    steps: int | None = _setting("Run", _count(1), "Train for this many updates.")
    epochs: float | None = _setting("Run", _POSITIVE, "Train for this many passes over the text.")
    time: float | None = _setting("Run", _DURATION, "Wall clock of the whole command: 90s, 5m, 2h.")

    val: tuple[str, ...] | None = _setting("Data", PATHS, "Validation text, instead of holding out 5%. Repeatable.")
    tokenizer: str | None = _setting("Data", _PATH, "A tokenizer.json or Hugging Face name, instead of training one.")
    vocab_size: int | None = _setting("Data", _count(257), "Size of the tokenizer to train.")
    max_tokens: int | None = _setting("Data", _count(2), "Keep at most this many training tokens.")
    include: tuple[str, ...] | None = _setting("Data", GLOBS, "In folders, read only matching files. Repeatable.")
    exclude: tuple[str, ...] | None = _setting("Data", GLOBS, "In folders, leave out matching files. Repeatable.")
    as_text: tuple[str, ...] | None = _setting("Data", GLOBS, "Read matching files as plain text, whatever their format. Repeatable.")
    text_field: str | tuple[str, ...] | None = _setting("Data", FIELDS, "The field or column that holds the text of a record. Repeat it to join several.")
    separator: str | None = _setting("Data", _LINE, "In plain text, a line that is only this ends a document.")
    encoding: str | None = _setting("Data", _NAME, "The files' encoding, instead of detecting it.")
    raw: bool | None = _setting("Data", SWITCH, "Keep CRLF and CR line ends.")
    keep_secrets: bool | None = _setting("Data", SWITCH, "Read files such as .env, and leave keys, tokens and passwords in the text.")
    strict: bool | None = _setting("Data", SWITCH, "Fail on any file or record that would be skipped.")

    base: str | None = _setting("Model", _MODEL, "Train only recall, on this frozen Hugging Face model: a name or a folder.")
    d_model: int | None = _setting("Model", _count(2, 2**20), "Width. Chosen from the corpus and the run's length.")
    layers: int | None = _setting("Model", _count(1), "Depth. Chosen likewise.")
    mixer: str | None = _setting("Model", _MIXERS, "delta (the default), attention, ttt-linear, ttt-mlp or your own. Several repeat over the layers.")
    heads: int | None = _setting("Model", _count(1, 2**15), "Heads in each mixer. By default, about one for every 32 of the width.")
    recall: str | None = _setting("Model", _choice("corpus", "document", "off"), "What recall reaches: corpus (the default), document or off.")
    window: int | None = _setting("Model", _count(1), "Tokens that the gradient flows through.")
    dropout: float | None = _setting("Model", _SHARE, "Chosen from how often the text will be repeated.")
    memory_budget: float | None = _setting("Model", _SIZE, "Peak memory of a process, or of its GPU: 2GiB.")
    init_from: str | None = _setting("Model", _PATH, "Fine-tune this model, with its shape and tokenizer.")

    batch_size: int | None = _setting("Update", _count(1), "Windows per update, over all processes.")
    micro_batch: int | None = _setting("Update", _count(1), "Windows that a process holds at once.")
    optimizer: str | None = _setting("Update", _choice("muon", "adamw"), "muon (the default) or adamw.")
    lr: float | None = _setting("Update", _POSITIVE, "Peak learning rate.")
    weight_decay: float | None = _setting("Update", _NOT_NEGATIVE, "Decoupled weight decay.")
    schedule: str | None = _setting("Update", _choice("linear", "cosine", "step", "constant"), "linear (the default), cosine, step or constant.")
    warmup: int | None = _setting("Update", _count(0), "Steps over which the rate rises.")
    clip_norm: float | None = _setting("Update", _NOT_NEGATIVE, "Limit on the gradient norm: 1 by default, 0 for none.")
    clip_value: float | None = _setting("Update", _NOT_NEGATIVE, "Limit on each gradient entry: none by default.")
    precision: str | None = _setting("Update", _choice("auto", "fp32", "bf16", "fp16"), "auto (the default), fp32, bf16 or fp16.")
    loss_scaling: str | None = _setting("Update", _choice("auto", "none", "static", "dynamic"), "none, static, dynamic or auto (dynamic for fp16).")
    loss_scale: float | None = _setting("Update", _number("a number from 1 to 2^24", lambda x: 1 <= x <= 2**24), "The first loss scale: 32768 by default.")
    last_token_only: bool | None = _setting("Update", SWITCH, "Learn from only the last token of each window.")
    seed: int | None = _setting("Update", _count(0), "For the first weights, the order and dropout: 0 by default.")

    stop_after: int | None = _setting("Run", _count(1), "Pause once this step is done.")
    eval_every: int | None = _setting("Run", _count(1), "Steps between evaluations.")
    checkpoint_every: int | None = _setting("Run", _count(1), "Steps between checkpoints, instead of going by time.")
    keep_checkpoints: int | None = _setting("Run", _count(1), "How many checkpoints to keep: 3 by default.")
    patience: int | None = _setting("Run", _count(0), "Stop after this many evaluations with no gain. 0 never stops.")
    min_improvement: float | None = _setting("Run", _NOT_NEGATIVE, "The least gain that counts for --patience.")
    device: str | None = _setting("Run", _NAME, "auto (the default), cpu, cuda, cuda:N or mps.")
    parallel: str | None = _setting("Run", _choice("ddp", "fsdp"), "Under torchrun: ddp (the default) or fsdp.")
    compile: str | None = _setting("Run", _choice("auto", "on", "off"), "Compile the blocks: on, off or auto (the default: in long runs on a GPU).")
    rank_timeout: float | None = _setting("Run", _DURATION, "Under torchrun: how long to wait for another process: 5m by default.")
    tensorboard: bool | None = _setting("Run", SWITCH, "Also log to RUN/tensorboard.")

    arch: str | None = _setting("Axiom", _choice("ttt", "axiom"), "ttt (the default), or axiom for the model of the Axiom engine.")
    inner_lr: float | None = _setting("Axiom", _NOT_NEGATIVE, "The rate of the fast weights.")
    stabilize: bool | None = _setting("Axiom", SWITCH, "Unit keys and a clamped state.")
    learned_gate: bool | None = _setting("Axiom", SWITCH, "A learned forget gate.")
    gradient: str | None = _setting("Axiom", _choice("window", "token"), "Cut the gradient at each window (the default) or token.")
    # fmt: on

    @classmethod
    def parse(cls, given: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> Self:
        """Check `given`, and lay it over the settings in the TOML file `config`."""
        values = _parse_all(given, flag)
        if config is not None:
            written = _read_toml(Path(expand_home(config)))
            from_file = _parse_all(written, lambda key: f"{key} in {config}")
            overruled = LENGTHS if values.keys() & set(LENGTHS) else ()
            values = {k: v for k, v in from_file.items() if k not in overruled} | values
        pairs = [("tokenizer", "vocab_size"), ("init_from", "vocab_size")]
        for group in (LENGTHS, *pairs, *(("base", name) for name in _SET_BY_BASE)):
            if len(clash := [flag(name) for name in group if name in values]) > 1:
                raise InputError(f"{' and '.join(clash)} cannot be combined. Give one of them.")
        return cls(**values)

    def given(self, group: str | None = None) -> dict[str, Any]:
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) is not None
            and group in (None, field.metadata["group"])
        }


def _parse_all(given: Mapping[str, Any], label: Callable[[str], str]) -> dict[str, Any]:
    kinds = {field.name: field.metadata["kind"] for field in dataclasses.fields(Settings)}
    values = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in kinds:
            close = difflib.get_close_matches(name, kinds, n=1)
            cure = f"Did you mean {close[0]}?" if close else "See `fastweight train --help`."
            named = key if label is flag else label(key)  # The command line stops it earlier.
            raise InputError(f"There is no setting {named}. {cure}")
        if value is not None:
            try:
                values[name] = kinds[name].parse(value)
            except ValueError as error:
                is_large = isinstance(error, _TooLargeError)
                expected = f"at most {error}" if is_large else kinds[name].expected
                raise InputError(f"{label(key)} cannot be {value!r}. Give {expected}.") from None
    return values


def check_confidence(value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise InputError(f"--min-confidence must be a number from 0 to 1, not {value!r}.")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")  # As PowerShell writes it.
        return tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct it.") from error


def require_base_packages() -> None:
    """It imports nothing. transformers takes seconds, and a quantised base can do without."""
    if not all(map(find_spec, ("platformdirs", "transformers"))):
        raise InputError("A pretrained base needs more packages: pip install 'fastweight[hf]'")
