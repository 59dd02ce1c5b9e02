"""From a command to a finished or paused run: claim the folder, plan or resume, and train."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fastweight._checkpoint.layout import RunFolder
from fastweight._checkpoint.model_folder import StoredModel
from fastweight._checkpoint.step_folder import Checkpoint
from fastweight._config import Settings
from fastweight._data.cache import TokenCache
from fastweight._data.windows import Windows
from fastweight._errors import FastweightError, InputError
from fastweight._model.network import Network
from fastweight._model.registry import build_network, describe
from fastweight._ops import cuda
from fastweight._optim.precision import Precision, choose_precision
from fastweight._progress import Progress, log
from fastweight._train import resuming, sizing
from fastweight._train.corpus import given_tokenizer, open_corpus
from fastweight._train.hardware import Hardware
from fastweight._train.journal import require_tensorboard
from fastweight._train.loop import MOST_SKIPS_IN_A_ROW, Job, Trainer, final_reason
from fastweight._train.plan import Plan
from fastweight._train.process import keep_freed_memory, private_randomness
from fastweight._train.recipe import Recipe
from fastweight._train.run_file import RunFile, claim
from fastweight._train.state import Tally, read_tally
from fastweight._train.summary import TrainResult, latest_checkpoint
from fastweight._train.team import Team, join_team
from fastweight._train.validation import Validation, document_spans

# Compiling takes about a minute, and should be a small part of the run.
_SECONDS_TO_REPAY_COMPILING, _STEPS_TO_REPAY_COMPILING = 900, 10_000


@dataclasses.dataclass(frozen=True)
class Request:
    corpus: Sequence[str | Path]
    run: RunFolder
    settings: Settings
    open_model: Callable[[str], StoredModel]
    progress: Progress
    started: float
    """When the command began, by `time.monotonic`."""


def launch(request: Request) -> TrainResult:
    run, settings = request.run, request.settings
    with join_team() as team, contextlib.ExitStack() as stack:
        team.on_leader(lambda: stack.enter_context(claim(run)))
        stored = team.on_leader(lambda: RunFile.read(run).plan)
        checkpoint = team.on_leader(lambda: latest_checkpoint(run))
        wishes = settings if stored is None else resuming.revise(stored, settings)
        hardware = team.together(lambda: _find_hardware(wishes, team))
        plan = team.on_leader(
            lambda: (
                _new_plan(request, hardware)
                if stored is None
                else _resumed_plan(request, stored, checkpoint, hardware)
            )
        )
        job, network = team.together(lambda: _build(request, plan, checkpoint is None))
        keep_freed_memory()
        cuda.allow_compiling(
            (plan.time or 0) >= _SECONDS_TO_REPAY_COMPILING
            or (plan.steps or 0) >= _STEPS_TO_REPAY_COMPILING
        )
        trainer = Trainer(job, network, team, hardware.device, hardware.precision)
        if checkpoint is not None:
            trainer.resume(checkpoint)
        if plan != stored:
            team.on_leader(lambda: dataclasses.replace(RunFile.read(run), plan=plan).write(run))
        reason = trainer.run(request.started, request.progress, settings.stop_after)
    tally = trainer.state.tally
    if reason == "non_finite":
        raise FastweightError(
            f"The loss or gradient was not finite in {MOST_SKIPS_IN_A_ROW} steps in a row, up to "
            f"step {tally.step}. None of them was applied, and the run is saved. {_cure(hardware)}"
        )
    if tally.best_step is None and final_reason(plan, tally, trainer.state.stopping.stale):
        raise FastweightError(
            f"The run ended at step {tally.step} with no model to keep: its validation loss was "
            "never finite. Start a new run with a lower --lr."
        )
    return TrainResult(
        run.path, tally.step, plan.parameters, *tally.best(), reason, tally.tokens_per_second()
    )


def _cure(hardware: Hardware) -> str:
    if hardware.precision is Precision.FP32:
        return "Start a new run with a lower --lr."
    return "Go on with --precision fp32, or start a new run with a lower --lr."


def _find_hardware(wishes: Plan | Settings, team: Team) -> Hardware:
    if wishes.tensorboard:
        require_tensorboard()
    device = team.device(wishes.device or "auto")
    return Hardware(device, choose_precision(wishes.precision or "auto", device), team.size)


def _new_plan(request: Request, hardware: Hardware) -> Plan:
    settings, tokenizer, base = request.settings, given_tokenizer(request.settings), {}
    if settings.init_from is not None:
        model = request.open_model(settings.init_from)
        if tokenizer is not None and tokenizer.digest != model.tokenizer.digest:
            raise InputError("The model of --init-from has another tokenizer. Drop --tokenizer.")
        if model.tokenizer.start_token is None:
            raise InputError(
                f"The tokenizer of {settings.init_from} has no end-of-text token to put between "
                "documents. Train it further with `fastweight train-semantic`."
            )
        settings, tokenizer = sizing.adopt_shape(settings, model.network), model.tokenizer
        base = describe(model.network)[1]
    sizing.shape_options(settings)  # Refuse these before the slow part.
    work = None
    if settings.time is not None:
        left = settings.time - (time.monotonic() - request.started)
        work = hardware.work_within(max(left, settings.time / 4))
    recipe = Recipe(settings, hardware.device.type, work)
    cache = open_corpus(request.run, request.corpus, recipe, tokenizer, request.progress)
    documents = "1 document" if cache.documents == 1 else f"{cache.documents:,} documents"
    log.info(
        f"Text:   {documents}, {cache.bytes:,} bytes; "
        f"{len(cache.train):,} tokens to train on and {len(cache.val):,} to validate on, "
        f"from a vocabulary of {cache.tokenizer.vocab_size:,}"
    )
    return sizing.make_plan(recipe, cache, hardware, base)


def _resumed_plan(
    request: Request, stored: Plan, checkpoint: Checkpoint | None, hardware: Hardware
) -> Plan:
    settings = request.settings
    plan = resuming.revise(stored, settings)
    recipe, tokenizer = Recipe(settings, hardware.device.type, None), given_tokenizer(settings)
    cache = open_corpus(request.run, request.corpus, recipe, tokenizer, request.progress)
    if cache.digest != plan.data:
        raise InputError(
            f"The tokens in {request.run.data} are not those that this run began with. "
            "Restore that folder, or choose a new --out."
        )
    tally = Tally() if checkpoint is None else read_tally(checkpoint)
    plan = resuming.extend(plan, settings, tally, len(Windows(cache.train, plan.window, plan.seed)))
    return sizing.refit_micro_batch(plan, stored, hardware, settings.micro_batch)


def _build(request: Request, plan: Plan, is_new: bool) -> tuple[Job, Network]:
    cache = TokenCache.open(request.run.data)
    with private_randomness(torch.device("cpu")):
        torch.default_generator.manual_seed(plan.seed)
        network = build_network(plan.arch, plan.shape, plan.dropout)
    if is_new and plan.init_from is not None:
        network.load_state_dict(request.open_model(plan.init_from).network.state_dict())
    spans = document_spans(cache.val, network.shape.start_token, plan.arch)
    validation = Validation(cache.val, spans, cache.tokenizer.byte_lengths)
    windows = Windows(cache.train, plan.window, plan.seed)
    return Job(request.run, plan, cache.tokenizer, windows, validation), network
