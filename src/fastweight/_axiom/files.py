"""Reads and writes the checkpoints of the Axiom engine and its trainer.

The engine loads many damaged checkpoints as some other model without a word. Those are refused.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fastweight._axiom.architecture import AxiomShape
from fastweight._axiom.network import AxiomNetwork
from fastweight._axiom.sidecar import (
    Sidecar,
    find_tokenizer,
    read_sidecar,
    sidecar_path,
)
from fastweight._axiom.tokenizer import (
    check_vocabulary,
    engine_tokenizer,
    parse_tokenizer,
)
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
    wanted = network.state_dict()
    added = {name for name in wanted if ADDED_IN_0_5.search(name)}
    is_old = added.isdisjoint(tensors)
    if is_old:
        tensors |= {name: torch.zeros_like(wanted[name]) for name in added}
    _check_tensors(path, tensors, wanted)
    network.load_state_dict(tensors)

    tokenizer = tokenizer or find_tokenizer(path, sidecar)
    try:
        content = tokenizer.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the tokenizer {tokenizer}: {error.strerror}. Check the path."
        ) from error
    check_vocabulary(parse_tokenizer(content, tokenizer), shape.vocab_size, tokenizer)
    if is_old:
        log.warning(
            "%s is from before Axiom 0.5.0. The %d tensors that it lacks were given neutral "
            "values (zero). It runs under the 0.5.0 update rule, so its loss may have changed.",
            path,
            len(added),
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


def _check_tensors(path: Path, found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    def damaged(fault: str) -> InputError:
        return InputError(f"{path} {fault}. Check that it is this model's, or restore a copy.")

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
    added = {name for name in wanted if ADDED_IN_0_5.search(name)}
    if is_old := added.isdisjoint(tensors):
        tensors |= {name: torch.zeros_like(wanted[name]) for name in added}
    _check_tensors(path, tensors, wanted)
    if is_old:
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
