"""One invocation of `train-semantic`: resume the last if it was interrupted, or begin another.

It chooses the model that Axiom's trainer would, and trains it in the same way.
"""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import psutil
import torch

from fastweight._allocator import keep_freed_memory
from fastweight._axiom.architecture import AxiomArchitecture
from fastweight._axiom.files import (
    named_tokenizers,
    optimizer_path,
    read_axiom,
    read_optimizer,
    read_sidecar,
    write_axiom,
    write_optimizer,
)
from fastweight._axiom.network import AxiomNetwork
from fastweight._axiom.semantic.corpus import AxiomCorpus, load_corpus, load_tokenizer
from fastweight._axiom.semantic.environment import VARIABLES, Environment
from fastweight._axiom.semantic.workspace import Workspace, open_workspace
from fastweight._axiom.shape import AxiomShape
from fastweight._config import Settings
from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import FastweightError, InputError
from fastweight._ops.device import choose_device
from fastweight._optim.optimizer_state import optimizer_tensors, restore_optimizer
from fastweight._optim.precision import Precision
from fastweight._plan.counters import Counters
from fastweight._plan.hardware import Hardware
from fastweight._plan.plan import Plan, Stage
from fastweight._progress import Progress, log
from fastweight._storage.checkpoint_store import Checkpoint
from fastweight._train.loop import Job, Trainer
from fastweight._train.process_settings import private_randomness
from fastweight._train.stopping import MOST_SKIPS_IN_A_ROW, hopeless_loss
from fastweight._train.train_step import finite_or_none
from fastweight._train.training_state import TrainingState, read_counters
from fastweight._train.validation import ValidationLoss

DEFAULT_TOKENIZER = Path("checkpoints/axiom_bpe.json")
_ENDINGS = {"steps": "AXIOM_STEP_CAP", "epochs": "AXIOM_EPOCHS", "patience": "AXIOM_PATIENCE"}
LADDER = ((256, 4), (384, 6), (512, 8), (640, 8))
MIN_IMPROVEMENT = 1e-3
_WEIGHT_DECAY = 0.01
_DEFAULT_BUDGET, _SHARE_OF_FREE_GPU_MEMORY = 2 << 30, 0.7
_FIXED_BY_THE_WEIGHTS = ("d_model", "layers", "learned_gate")


@dataclasses.dataclass
class BestFiles:
    workspace: Workspace
    network: AxiomNetwork
    tokenizer_path: Path
    plan: Plan
    windows: int
    """How many make an epoch."""
    wants_pauses: bool = False
    """A model taken at a pause could end up as the best, and the pause would change the result."""

    def next_window(self, state: TrainingState) -> int:
        return -state.sampler.remaining % self.windows

    def offer(self, state: TrainingState, measured: ValidationLoss, *, is_pause: bool) -> None:
        loss = measured.loss
        state.stopping.update(loss)
        # After a kill the files can be ahead of the steps being repeated, so it is their loss
        # that has to be beaten, and not the best in the state.
        best = self.workspace.record.loss
        # A short invocation that is still in its warm-up must be saved, for the next to go on.
        to_beat = hopeless_loss(self.plan, state.counters) if best is None else best
        is_better = to_beat - loss > MIN_IMPROVEMENT

        def write(weights: Path) -> None:
            write_axiom(weights, self.network, self.tokenizer_path, loss, self.plan.last_token_only)
            write_optimizer(weights, optimizer_tensors(state.optimizer))

        if is_better:
            self.workspace.replace_files(write, loss=loss, next_window=self.next_window(state))
        step = state.counters.step
        log.info(
            f"Epoch {step / self.windows:.3g}, step {step:,}: validation loss "
            f"{loss:.4f} nats per token, {'saved' if is_better else 'no improvement'}"
        )

    def repair(self, state: TrainingState) -> None:
        """The workspace has seen to that."""

    def is_failure(self, counters: Counters) -> bool:
        return self.workspace.record.loss is None


def invoke(
    environment: Environment, progress: Progress, started: float
) -> tuple[str, float | None]:
    """Why it stopped, and the validation loss of the model in the files."""
    with open_workspace(environment.checkpoint) as workspace:
        trainer, best = _set_up(environment, workspace)
        keep_freed_memory()
        reason = trainer.run(started, progress)
        if reason.startswith("SIG"):
            return reason, workspace.record.loss
        workspace.finish(next_window=best.next_window(trainer.state))
    cure = "Lower AXIOM_LR or AXIOM_INNER_LR, or set AXIOM_TTT_STABILIZE=1."
    if trainer.state.scaler.overflowed_in_a_row >= MOST_SKIPS_IN_A_ROW:
        raise FastweightError(
            f"The loss or gradient was not finite in {MOST_SKIPS_IN_A_ROW} steps in a row. None of "
            f"them was applied, and any model saved before is intact. {cure}"
        )
    if reason == "diverged":
        raise FastweightError(
            "Training has diverged: the loss is far worse than a uniform guess, or not finite. "
            f"That model was not saved, and any saved before is intact. {cure}"
        )
    log.info(
        f"Stopped by {_ENDINGS[reason]} after {trainer.state.counters.step:,} steps. The best "
        f"model is in {environment.checkpoint}."
    )
    return reason, workspace.record.loss


def _set_up(environment: Environment, workspace: Workspace) -> tuple[Trainer, BestFiles]:
    device = Hardware.find(Settings(), AxiomArchitecture(), processes=1).device
    stored = None
    if workspace.record.files["weights"] is None:
        tokenizer_path = environment.tokenizer or DEFAULT_TOKENIZER
        workspace.check_for_clashes(tokenizer_path)
        corpus = load_corpus(environment, tokenizer_path)
        shape = _new_shape(environment, workspace, corpus.tokenizer.vocab_size)
    else:
        tokenizer_path = _own_tokenizer(environment, workspace)
        stored, _, sidecar = read_axiom(workspace.weights, tokenizer_path)
        shape = _continued_shape(environment, stored.shape)
        if environment.last_token_only is None:
            environment = dataclasses.replace(environment, last_token_only=sidecar.last_token_only)
        corpus = load_corpus(environment, tokenizer_path)

    with private_randomness(torch.device("cpu")):
        torch.default_generator.manual_seed(0)
        network = AxiomNetwork(shape)
    plan = _make_plan(environment, network, corpus)
    log.info(
        f"Model:  width {shape.d_model}, {shape.layers} layers, {plan.parameters:,} parameters, "
        f"on {device}; {len(corpus.windows):,} steps in an epoch"
    )
    if interrupted := _find_interrupted(workspace, corpus, shape):
        plan = _with_a_last_evaluation(plan, interrupted)
    best = BestFiles(workspace, network, tokenizer_path, plan, len(corpus.windows))
    callbacks = [functools.partial(_log_step, environment.log_every)]
    job = Job(
        workspace.run, plan, corpus.tokenizer, corpus.windows, corpus.validation, best, callbacks
    )
    trainer = Trainer(job, network, ProcessGroup(), device, Precision.FP32)
    if interrupted:
        trainer.resume(interrupted)
    else:
        _begin(trainer, workspace, corpus, stored, device)
    return trainer, best


def _log_step(every: int, record: dict[str, Any]) -> None:
    if every and record["step"] % every == 0 and not record["skipped"]:
        log.info("step {step}  loss {loss:.4f} nats/token  lr {lr:.3g}".format(**record))


def _own_tokenizer(environment: Environment, workspace: Workspace) -> Path:
    """With another tokenizer a good model would score badly, and be replaced at once."""
    weights, given = workspace.weights, environment.tokenizer
    named = named_tokenizers(weights, read_sidecar(weights))
    choices = [given] if given else named or [DEFAULT_TOKENIZER]
    cure = (
        "Set AXIOM_BPE to the tokenizer that it was trained with, or AXIOM_BPE_CKPT to a new path."
    )
    if not os.path.isfile(choices[0]):
        raise InputError(f"{weights} exists, but the tokenizer {choices[0]} does not. {cure}")
    digest = functools.cache(lambda path: load_tokenizer(path).digest)
    recorded = workspace.record.tokenizer
    expected = {recorded} if recorded else set(map(digest, named))
    if len(expected) > 1 and not given:
        raise InputError(f"The tokenizer of {weights} may be {named[0]} or {named[1]}. {cure}")
    for path in choices:
        if not expected or digest(path) in expected:
            return path
    raise InputError(f"{choices[0]} is not the tokenizer of {weights}. {cure}")


def _find_interrupted(
    workspace: Workspace, corpus: AxiomCorpus, shape: AxiomShape
) -> Checkpoint | None:
    record = workspace.record
    if record.unfinished is None:
        return None
    now = corpus.digest, corpus.tokenizer.digest, dataclasses.asdict(shape)
    if (record.corpus, record.tokenizer, record.unfinished) != now:
        log.warning(
            "The last invocation was interrupted, but the text, window or model has changed "
            "since. The steps that it had not saved in %s are dropped.",
            workspace.weights,
        )
        return None
    return workspace.load_checkpoint()


def _with_a_last_evaluation(plan: Plan, interrupted: Checkpoint) -> Plan:
    """If the length was lowered to less than is done, one more step leads to an evaluation."""
    counters = read_counters(interrupted)
    if counters.stop_reason in _ENDINGS or counters.evaluation is not None:
        return plan
    return dataclasses.replace(plan, steps=max(plan.steps or 0, interrupted.step + 1))


def _begin(
    trainer: Trainer,
    workspace: Workspace,
    corpus: AxiomCorpus,
    stored: AxiomNetwork | None,
    device: torch.device,
) -> None:
    moments, updates, loss, next_window = {}, 0, None, 0
    if stored is not None:
        weights, record = workspace.weights, workspace.record
        trainer.state.network.load_state_dict(stored.state_dict())
        if moments := read_optimizer(weights, stored) or {}:
            updates = int(moments["lm_head.weight.step"])
        else:
            log.warning("There is no %s, so the optimizer starts anew.", optimizer_path(weights))
        # The sidecar's figure may be from other text, or a placeholder.
        measured = corpus.validation.measure(stored.to(device), ProcessGroup()).loss
        loss = finite_or_none(measured)
        is_known = record.corpus == corpus.digest
        next_window = record.next_window if is_known else updates % len(corpus.windows)
        log.info(
            f"Continuing from {weights} after {updates:,} updates, at window {next_window:,}. "
            f"Its validation loss is {measured:.4f} nats per token."
        )
    workspace.begin(
        dataclasses.asdict(trainer.state.network.shape),
        loss=loss,
        tokenizer=corpus.tokenizer.digest,
        corpus=corpus.digest,
        next_window=next_window,
    )
    # Take up the optimizer, the warm-up, the data and the loss to beat where they were.
    state = trainer.state
    if moments:
        restore_optimizer(state.optimizer, moments)
    state.counters.position = updates
    state.sampler.commit(len(state.sampler.take(next_window)))
    state.stopping.best = loss


def ladder_bytes(d: int, layers: int, vocab_size: int, window: int) -> int:
    parameters = 2 * vocab_size * d + 3 * layers * d * d + layers * d + d
    return 16 * parameters + 12 * window * vocab_size


def choose_rung(vocab_size: int, window: int, budget: float) -> tuple[int, int]:
    fitting = [rung for rung in LADDER if ladder_bytes(*rung, vocab_size, window) <= budget]
    return max(fitting, default=LADDER[0])


def _memory_budget(environment: Environment, workspace: Workspace, vocab_size: int) -> float:
    device = choose_device()  # Axiom's rule goes by the GPU, wherever the model then trains.
    if environment.budget_mib is not None:
        return environment.budget_mib << 20
    if device.type != "cuda":
        return _DEFAULT_BUDGET
    # Free memory comes and goes, and must not move an interrupted invocation to another rung.
    if begun := workspace.record.unfinished:
        return ladder_bytes(begun["d_model"], begun["layers"], vocab_size, environment.window)
    return _SHARE_OF_FREE_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]


def _new_shape(environment: Environment, workspace: Workspace, vocab_size: int) -> AxiomShape:
    budget = _memory_budget(environment, workspace, vocab_size)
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


def _continued_shape(environment: Environment, stored: AxiomShape) -> AxiomShape:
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


def _make_plan(environment: Environment, network: AxiomNetwork, corpus: AxiomCorpus) -> Plan:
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
