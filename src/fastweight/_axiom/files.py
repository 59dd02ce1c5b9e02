"""Reads and writes the checkpoints of the Axiom engine and its trainer.

The engine loads many damaged checkpoints as some other model without a word. Those are refused.
"""

import contextlib
import dataclasses
import filecmp
import json
import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from fastweight._axiom.network import AxiomNetwork
from fastweight._axiom.shape import AxiomShape
from fastweight._axiom.tokenizer import check_vocabulary, engine_tokenizer, parse_tokenizer
from fastweight._errors import InputError
from fastweight._files import explain_write_errors, staged_folder, write_atomic
from fastweight._model.network import Network
from fastweight._progress import log
from fastweight._storage.tensor_files import read_tensors, write_tensors
from fastweight._versioned_files import encode_json

# Zero is neutral for all of these: b and τ are added, s, u and c enter as 2σ(0) = 1, and with
# α = 0 the rate does not depend on the size of the error.
ADDED_IN_0_5 = re.compile(r"\.(fast_bias|lr_scale|learnable_token_idx|w_lr|surprise)\.")
STEP_KEY = "__step_t__"
MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
NEWEST_SCHEMA = 1
_DESCRIPTIONS = {
    int: "a whole number above 0",
    float: "a finite number",
    str: "a string",
    bool: "true or false",
}


@dataclasses.dataclass(frozen=True)
class Sidecar:
    """The `.meta.json` file, from which the engine learns a model's size and mode."""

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


def _find_tokenizer(weights: Path, sidecar: Sidecar) -> Path:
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


def read_axiom(path: Path, tokenizer: Path | None = None) -> tuple[AxiomNetwork, Path, Sidecar]:
    """The model, which has no start token, with the path of its tokenizer and its sidecar."""
    tensors = read_tensors(path)
    sidecar = read_sidecar(path)
    _check_size(path, tensors, sidecar)
    shape = AxiomShape(
        vocab_size=sidecar.vocab_size,
        d_model=sidecar.d_model,
        layers=sidecar.n_layers,
        start_token=-1,
        inner_lr=float(sidecar.lr_inner),
        norm_eps=float(sidecar.norm_eps),
        stabilize=sidecar.stabilize,
        learned_gate=sidecar.learned_gate,
    )
    with torch.random.fork_rng(devices=[]):
        network = AxiomNetwork(shape)
    added = _complete(path, tensors, network.state_dict())
    network.load_state_dict(tensors)

    tokenizer = tokenizer or _find_tokenizer(path, sidecar)
    try:
        content = tokenizer.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the tokenizer {tokenizer}: {error.strerror}. Check the path."
        ) from error
    check_vocabulary(parse_tokenizer(content, tokenizer), shape.vocab_size, tokenizer)
    if added:
        log.warning(
            "%s is from before Axiom 0.5.0. The %d tensors that it lacks were given neutral "
            "values (zero). It runs under the 0.5.0 update rule, so its loss may have changed.",
            path,
            added,
        )
    return network, tokenizer, sidecar


def _check_size(path: Path, tensors: Mapping[str, Tensor], sidecar: Sidecar) -> None:
    """Runs before a network is built, which a wrong sidecar could make enormous."""
    head, query = tensors.get("lm_head.weight"), tensors.get("native_block_0.w_q.weight")
    if head is None or query is None or head.ndim != 2 or query.shape != head.shape[1:] * 2:
        raise InputError(f"{path} does not hold the weights of an Axiom model. Check the path.")
    found = {
        "vocab_size": head.shape[0],
        "d_model": head.shape[1],
        "n_layers": sum(name.endswith(".w_q.weight") for name in tensors),
        "learned_gate": any(".w_alpha." in name for name in tensors),
    }
    for name, value in found.items():
        if getattr(sidecar, name) != value:
            raise InputError(
                f"{sidecar_path(path)} has {name} = {getattr(sidecar, name)}, but the weights in "
                f"{path.name} have {value}. Correct the sidecar, or restore both from a copy."
            )


def _complete(path: Path, found: dict[str, Tensor], wanted: Mapping[str, Tensor]) -> int:
    """Add the zeros that a file from before 0.5.0 lacks, and count them. Refuse other faults."""

    def damaged(fault: str) -> InputError:
        return InputError(f"{path} {fault}. Check that it is this model's, or restore a copy.")

    newer = {name for name in wanted if ADDED_IN_0_5.search(name)}
    added = newer if newer.isdisjoint(found) else set()
    found |= {name: torch.zeros_like(wanted[name]) for name in added}
    if missing := wanted.keys() - found.keys():
        raise damaged(f"lacks {_some(missing)}")
    if extra := found.keys() - wanted.keys():
        raise damaged(f"holds {_some(extra)}, for which the model has no place")
    for name, tensor in found.items():
        if tensor.shape != wanted[name].shape:
            raise damaged(f"has {name} as {list(tensor.shape)}, not {list(wanted[name].shape)}")
        if tensor.dtype != torch.float32:
            raise damaged(f"has {name} as {tensor.dtype}, not float32")
        if not tensor.isfinite().all():
            raise damaged(f"has NaN or infinity in {name}")
    return len(added)


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def write_axiom(
    path: Path,
    network: AxiomNetwork,
    tokenizer_path: Path | str,
    val_ce: float,
    last_token_only: bool = False,
) -> None:
    """Write the weights and their sidecar, each atomically. The tokenizer is only named."""
    shape = network.shape
    sidecar = Sidecar(
        d_model=shape.d_model,
        n_layers=shape.layers,
        vocab_size=shape.vocab_size,
        lr_inner=shape.inner_lr,
        norm_eps=shape.norm_eps,
        val_ce=val_ce,
        tokenizer=str(tokenizer_path),
        stabilize=shape.stabilize,
        last_token_only=last_token_only,
        learned_gate=shape.learned_gate,
    )
    tensors = _finite_float32(path, network.state_dict())
    description = encode_json(dataclasses.asdict(sidecar))
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    # A kill between the writes leaves neither weights without a sidecar, nor a sidecar that
    # credits the old weights with the new loss.
    if path.exists():
        write_tensors(path, tensors)
        write_atomic(sidecar_path(path), description)
    else:
        write_atomic(sidecar_path(path), description)
        write_tensors(path, tensors)


def _finite_float32(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted = {name: tensor.float() for name, tensor in tensors.items()}
    if broken := [name for name, tensor in converted.items() if not tensor.isfinite().all()]:
        raise InputError(
            f"{path.name} was not written, since {_some(broken)} holds NaN or infinity. "
            "Go back to an earlier checkpoint, and train with a lower rate."
        )
    return converted


def optimizer_path(weights: Path) -> Path:
    return weights.with_name(f"{weights.name}.optim")


def read_optimizer(weights: Path, network: AxiomNetwork) -> dict[str, Tensor] | None:
    """The AdamW state beside `weights`, if there is one, as `restore_optimizer` takes it."""
    path = optimizer_path(weights)
    if not path.exists():
        return None
    try:
        return _read_moments(path, network)
    except InputError as error:
        raise InputError(f"{error} Or delete it, to go on with a fresh optimizer.") from error


def _read_moments(path: Path, network: AxiomNetwork) -> dict[str, Tensor]:
    tensors = read_tensors(path)
    step = tensors.pop(STEP_KEY, None)
    if step is None or step.dtype != torch.uint32 or step.ndim:
        raise InputError(f"{path} has no step count {STEP_KEY} that is one U32. Restore a copy.")
    parameters = dict(network.named_parameters())
    wanted = {f"{name}.{key}": each for name, each in parameters.items() for key in MOMENTS}
    if _complete(path, tensors, wanted):
        log.info("%s is from before Axiom 0.5.0. The moments that it lacks start at zero.", path)
    state = {f"{name}.step": torch.tensor(float(step.item())) for name in parameters}
    for key, slot in MOMENTS.items():
        state |= {f"{name}.{slot}": tensors[f"{name}.{key}"] for name in parameters}
    return state


def write_optimizer(weights: Path, state: Mapping[str, Tensor]) -> None:
    """Write what `optimizer_tensors` gives for AdamW, beside `weights`.

    The layout follows the source of Axiom's trainer, which has never been run on these files.
    """
    path = optimizer_path(weights)
    names = {key.rpartition(".")[0] for key in state}
    slots = {f"{name}.{slot}" for name in names for slot in (*MOMENTS.values(), "step")}
    steps = {int(state[f"{name}.step"]) for name in names} if slots == state.keys() else set()
    if len(steps) != 1:
        raise InputError(
            f"{path.name} can only hold AdamW's moments and one step count. Train every parameter "
            "with AdamW."
        )
    moments = {f"{n}.{key}": state[f"{n}.{slot}"] for n in names for key, slot in MOMENTS.items()}
    step = torch.tensor(steps.pop(), dtype=torch.uint32)
    write_tensors(path, _finite_float32(path, moments) | {STEP_KEY: step})


def export_axiom(network: Network, tokenizer_json: str, folder: Path, val_ce: float) -> None:
    """Write the three files that the engine needs, all at once, into a new or empty folder."""
    if not isinstance(network, AxiomNetwork):
        raise InputError(
            "The Axiom engine runs only its own architecture, and has nothing that could compute "
            "this model's heads, convolutions, MLPs or residual paths. Train with --arch axiom, "
            "or export this model with --format hf."
        )
    tokenizer = engine_tokenizer(tokenizer_json)
    check_vocabulary(parse_tokenizer(tokenizer), network.shape.vocab_size)
    with explain_write_errors(folder):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give a new or empty folder.")
        present = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if present:
        raise InputError(f"{folder} already holds {_some(present)}. Give a new or empty folder.")
    with staged_folder(folder.resolve()) as staged:
        write_axiom(staged / "model.bin", network, "tokenizer.json", val_ce)
        write_atomic(staged / "tokenizer.json", tokenizer)
