"""The AXIOM_* variables that set Axiom's trainer."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from fastweight._errors import InputError
from fastweight._progress import log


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
_USUAL_CHECKPOINT = Path("checkpoints/axiom_production_bpe.bin")


@dataclasses.dataclass(frozen=True)
class Environment:
    """None leaves the choice to an existing checkpoint, and failing that to the recipe."""

    corpus: Annotated[Path, "AXIOM_CORPUS_OUT", _FOLDER] = Path("checkpoints/corpus")
    tokenizer: Annotated[Path | None, "AXIOM_BPE", _FILE] = None
    checkpoint: Annotated[Path, "AXIOM_BPE_CKPT", _FILE] = _USUAL_CHECKPOINT
    d_model: Annotated[int | None, "AXIOM_DMODEL", _whole(1)] = None
    layers: Annotated[int | None, "AXIOM_NLAYERS", _whole(1)] = None
    budget_mib: Annotated[int | None, "AXIOM_VRAM_BUDGET_MB", _whole(0)] = None
    lr: Annotated[float, "AXIOM_LR", _NUMBER] = 3e-3
    inner_lr: Annotated[float | None, "AXIOM_INNER_LR", _NUMBER] = None
    epochs: Annotated[int, "AXIOM_EPOCHS", _whole(1)] = 8
    step_cap: Annotated[int, "AXIOM_STEP_CAP", _whole(1)] = 4000
    patience: Annotated[int, "AXIOM_PATIENCE", _whole(0)] = 3
    window: Annotated[int, "AXIOM_TRAIN_WIN", _whole(2)] = 128
    max_tokens: Annotated[int, "AXIOM_MAX_TOKENS", _whole(1)] = 2_000_000
    clip_norm: Annotated[float, "AXIOM_GRAD_CLIP", _NUMBER] = 1.0
    warmup: Annotated[int, "AXIOM_WARMUP_STEPS", _whole(0)] = 100
    log_every: Annotated[int, "AXIOM_LOG_EVERY", _whole(0)] = 0
    last_token_only: Annotated[bool | None, "AXIOM_TRAIN_LAST_TOKEN_ONLY", _SWITCH] = None
    stabilize: Annotated[bool | None, "AXIOM_TTT_STABILIZE", _SWITCH] = None
    learned_gate: Annotated[bool | None, "AXIOM_LEARNED_GATE", _SWITCH] = None
    keep_secrets: bool = False
    """From the command's one flag."""


VARIABLES = {
    hint.__metadata__[0]: (field, hint.__metadata__[1])
    for field, hint in Environment.__annotations__.items()
    if hasattr(hint, "__metadata__")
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
