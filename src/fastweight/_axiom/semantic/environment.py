"""The AXIOM_* variables that set Axiom's trainer."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastweight._errors import InputError
from fastweight._progress import log


@dataclasses.dataclass(frozen=True)
class Environment:
    """None leaves the choice to an existing checkpoint, and failing that to the recipe."""

    corpus: Path = Path("checkpoints/corpus")
    tokenizer: Path | None = None
    checkpoint: Path = Path("checkpoints/axiom_production_bpe.bin")
    d_model: int | None = None
    layers: int | None = None
    budget_mib: int | None = None
    lr: float = 3e-3
    inner_lr: float | None = None
    epochs: int = 8
    step_cap: int = 4000
    patience: int = 3
    window: int = 128
    max_tokens: int = 2_000_000
    clip_norm: float = 1.0
    warmup: int = 100
    log_every: int = 0
    last_token_only: bool | None = None
    stabilize: bool | None = None
    learned_gate: bool | None = None
    keep_secrets: bool = False
    """From the command's one flag."""


@dataclasses.dataclass(frozen=True)
class _Kind:
    description: str
    parse: Callable[[str], Any]
    is_valid: Callable[[Any], bool]


def _whole(least: int) -> _Kind:
    return _Kind(f"a whole number of at least {least}", int, lambda value: least <= value < 2**64)


_SWITCH_WORDS = {"1": True, "true": True, "0": False, "false": False, "": False}
_SWITCH = _Kind(
    "1, true, 0 or false",
    lambda text: _SWITCH_WORDS.get(text.strip().lower()),
    lambda value: value is not None,
)
_NUMBER = _Kind("a number of at least 0, such as 1e-3", float, lambda value: 0 <= value < math.inf)
_FOLDER = _Kind("the path of a folder", lambda text: text and Path(text), bool)
_FILE = _Kind(
    "the path of a file",
    lambda text: os.path.basename(text) and Path(text),
    lambda path: bool(path) and not os.path.isdir(path),
)

VARIABLES = {
    "AXIOM_CORPUS_OUT": ("corpus", _FOLDER),
    "AXIOM_BPE": ("tokenizer", _FILE),
    "AXIOM_BPE_CKPT": ("checkpoint", _FILE),
    "AXIOM_DMODEL": ("d_model", _whole(1)),
    "AXIOM_NLAYERS": ("layers", _whole(1)),
    "AXIOM_VRAM_BUDGET_MB": ("budget_mib", _whole(0)),
    "AXIOM_LR": ("lr", _NUMBER),
    "AXIOM_INNER_LR": ("inner_lr", _NUMBER),
    "AXIOM_EPOCHS": ("epochs", _whole(1)),
    "AXIOM_STEP_CAP": ("step_cap", _whole(1)),
    "AXIOM_PATIENCE": ("patience", _whole(0)),
    "AXIOM_TRAIN_WIN": ("window", _whole(2)),
    "AXIOM_MAX_TOKENS": ("max_tokens", _whole(1)),
    "AXIOM_GRAD_CLIP": ("clip_norm", _NUMBER),
    "AXIOM_WARMUP_STEPS": ("warmup", _whole(0)),
    "AXIOM_LOG_EVERY": ("log_every", _whole(0)),
    "AXIOM_TRAIN_LAST_TOKEN_ONLY": ("last_token_only", _SWITCH),
    "AXIOM_TTT_STABILIZE": ("stabilize", _SWITCH),
    "AXIOM_LEARNED_GATE": ("learned_gate", _SWITCH),
}


def read_environment(variables: Mapping[str, str]) -> Environment:
    if "RANK" in variables and variables.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "train-semantic takes one window a step, which several processes cannot share. Run "
            "it without torchrun, or use `fastweight train --arch axiom`."
        )
    given = {
        field: _parse(name, variables[name], kind)
        for name, (field, kind) in VARIABLES.items()
        if name in variables
    }
    if variables.get("AXIOM_FORGET_GATE"):
        log.warning(
            "AXIOM_FORGET_GATE is not applied in training, so an engine that has it set may run "
            "another model than the one trained. Unset it, and use AXIOM_LEARNED_GATE=1 for a gate."
        )
    return Environment(**given)


def _parse(name: str, text: str, kind: _Kind) -> Any:
    try:
        if kind.is_valid(value := kind.parse(text)):
            return value
    except ValueError:
        pass
    raise InputError(
        f"{name} must be {kind.description}, not {text!r:.200}. Correct it, or unset it."
    )
