"""The `.meta.json` file from which the Axiom engine learns a model's size and mode."""

import contextlib
import dataclasses
import filecmp
import json
import os
import sys
from pathlib import Path, PureWindowsPath
from typing import Any

from fastweight._errors import InputError
from fastweight._progress import log

NEWEST_SCHEMA = 1
_DESCRIPTIONS = {
    int: "a whole number above 0",
    float: "a finite number",
    str: "a string",
    bool: "true or false",
}


@dataclasses.dataclass(frozen=True)
class Sidecar:
    d_model: int
    n_layers: int
    vocab_size: int
    lr_inner: float
    norm_eps: float
    val_ce: float
    tokenizer: str
    stabilize: bool = False
    last_token_only: bool = False
    learned_gate: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not _is_valid(value, field.type):
                wanted = next(text for kind, text in _DESCRIPTIONS.items() if kind is field.type)
                raise InputError(f"{field.name} must be {wanted}, not {value!r:.40}.")
            if field.name in ("lr_inner", "norm_eps") and value < 0:
                raise InputError(f"{field.name} must be 0 or more, not {value}.")


def _is_valid(value: Any, kind: Any) -> bool:
    if kind is float:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return is_number and abs(value) <= sys.float_info.max
    return type(value) is kind and (kind is not int or value > 0)


def sidecar_path(weights: Path) -> Path:
    return weights.with_suffix(".meta.json")


def read_sidecar(weights: Path) -> Sidecar:
    """The engine ignores a sidecar that it cannot use, and guesses. Here that is an error."""
    path = sidecar_path(weights)
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. It gives the size and mode of {weights.name}, "
            "so keep the two files together."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object. Restore it from a copy.")
    schema = content.get("schema_version", 0)
    if type(schema) is not int or not 0 <= schema <= NEWEST_SCHEMA:
        raise InputError(
            f"{path} has schema_version {schema!r:.40}, but this release reads 0 to "
            f"{NEWEST_SCHEMA}. Upgrade fastweight."
        )
    fields = dataclasses.fields(Sidecar)
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    if missing := [name for name in required if name not in content]:
        raise InputError(
            f"{path} lacks {', '.join(missing)}. Correct it, or restore it from a copy."
        )
    try:
        return Sidecar(**{f.name: content[f.name] for f in fields if f.name in content})
    except InputError as error:
        raise InputError(f"In {path}, {error} Correct it, or restore it from a copy.") from error


def named_tokenizers(weights: Path, sidecar: Sidecar) -> list[Path]:
    """The files that the sidecar may mean: its path as given, then that name beside the weights."""
    *folders, name = PureWindowsPath(sidecar.tokenizer).parts or [""]  # Splits at either slash.
    given, beside = Path(sidecar.tokenizer), weights.parent / name
    found = [path for path in dict.fromkeys([given, beside]) if os.path.isfile(path)]
    # The path is relative to wherever training ran. If it describes the weights' own folder, as
    # the default one does, then what it finds from the working folder is another project's.
    home = Path(os.path.abspath(weights)).parent.parts
    if beside in found and list(home[len(home) - len(folders) :]) == folders:
        return [beside]
    return found


def find_tokenizer(weights: Path, sidecar: Sidecar) -> Path:
    found = named_tokenizers(weights, sidecar)
    if not found:
        raise InputError(
            f"{sidecar_path(weights)} names the tokenizer {sidecar.tokenizer!r}, which is neither "
            f"there nor beside {weights.name}. Give it with --tokenizer."
        )
    with contextlib.suppress(OSError):  # Reading the chosen one will say what is wrong.
        if len(found) > 1 and not filecmp.cmp(found[0], found[1], shallow=False):
            log.warning(
                "Using the tokenizer %s, which the sidecar names, and not the different one at "
                "%s. If that is the model's, give it with --tokenizer.",
                *found,
            )
    return found[0]
