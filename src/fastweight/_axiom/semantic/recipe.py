"""The model that Axiom's trainer would choose, and the way it would train it."""

import dataclasses

import psutil
import torch

from fastweight._axiom.architecture import AxiomShape
from fastweight._axiom.network import AxiomNetwork
from fastweight._axiom.semantic.corpus import AxiomCorpus
from fastweight._axiom.semantic.environment import VARIABLES, Environment
from fastweight._errors import InputError
from fastweight._plan.plan import Plan, Stage
from fastweight._progress import log

LADDER = ((256, 4), (384, 6), (512, 8), (640, 8))
MIN_IMPROVEMENT = 1e-3
_WEIGHT_DECAY = 0.01
_DEFAULT_BUDGET, _SHARE_OF_FREE_GPU_MEMORY = 2 << 30, 0.7
_FIXED_BY_THE_WEIGHTS = ("d_model", "layers", "learned_gate")


def ladder_bytes(d: int, layers: int, vocab_size: int, window: int) -> int:
    parameters = 2 * vocab_size * d + 3 * layers * d * d + layers * d + d
    return 16 * parameters + 12 * window * vocab_size


def choose_rung(vocab_size: int, window: int, budget: float) -> tuple[int, int]:
    fitting = [rung for rung in LADDER if ladder_bytes(*rung, vocab_size, window) <= budget]
    return max(fitting, default=LADDER[0])


def memory_budget(environment: Environment, device: torch.device) -> float:
    if environment.budget_mib is not None:
        return environment.budget_mib << 20
    if device.type == "cuda":
        return _SHARE_OF_FREE_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]
    return _DEFAULT_BUDGET


def new_shape(environment: Environment, vocab_size: int, budget: float) -> AxiomShape:
    d_model, layers = choose_rung(vocab_size, environment.window, budget)
    shape = AxiomShape(vocab_size=vocab_size, d_model=d_model, layers=layers, start_token=-1)
    shape = _with_variables(shape, environment)
    needed = ladder_bytes(shape.d_model, shape.layers, vocab_size, window=0)
    if needed > psutil.virtual_memory().total:
        raise InputError(
            f"A model of width {shape.d_model} with {shape.layers} layers needs {needed >> 30:,} "
            "GiB to train, more than this machine has. Lower AXIOM_DMODEL or AXIOM_NLAYERS."
        )
    return shape


def continued_shape(environment: Environment, stored: AxiomShape) -> AxiomShape:
    shape = _with_variables(stored, environment)
    for name, (field, _) in VARIABLES.items():
        before, now = getattr(stored, field, None), getattr(shape, field, None)
        if before == now:
            continue
        difference = f"{name} asks for {now}, but {environment.checkpoint} has {before}."
        if field in _FIXED_BY_THE_WEIGHTS:
            raise InputError(
                f"{difference} Unset it to go on, or give a new AXIOM_BPE_CKPT to start anew."
            )
        log.info("%s Training goes on with %s.", difference, now)
    return shape


def _with_variables(shape: AxiomShape, environment: Environment) -> AxiomShape:
    fields = (*_FIXED_BY_THE_WEIGHTS, "inner_lr", "stabilize")
    given = {name: value for name in fields if (value := getattr(environment, name)) is not None}
    return dataclasses.replace(shape, gradient="token", **given)


def make_plan(environment: Environment, network: AxiomNetwork, corpus: AxiomCorpus) -> Plan:
    """For one invocation, whose steps count from 0."""
    epoch = len(corpus.windows)
    is_capped = environment.step_cap < environment.epochs * epoch
    steps = environment.step_cap if is_capped else environment.epochs * epoch
    return Plan(
        shape=network.shape,
        parameters=sum(each.numel() for each in network.parameters()),
        data=corpus.digest,
        stages=(Stage(0, steps),),
        steps=steps,
        epochs=None if is_capped else environment.epochs,
        window=corpus.windows.size,
        batch_size=1,
        micro_batch=1,
        shuffle=False,
        last_token_only=bool(environment.last_token_only),
        optimizer="adamw",
        lr=environment.lr,
        adamw_lr=environment.lr,
        betas=(0.9, 0.999),
        weight_decay=_WEIGHT_DECAY,
        adamw_weight_decay=_WEIGHT_DECAY,
        decay_all=True,
        schedule="constant",
        warmup=environment.warmup,
        clip_norm=environment.clip_norm,
        precision="fp32",
        eval_every=epoch,
        keep_checkpoints=2,
        patience=environment.patience,
        min_improvement=MIN_IMPROVEMENT,
    )
