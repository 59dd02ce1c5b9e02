"""From a command to a finished or paused run: claim the folder, plan or resume, and train."""

import contextlib
import dataclasses
import functools
import gc
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastweight._allocator import keep_freed_memory, keep_small_freed_blocks
from fastweight._config import Settings
from fastweight._distributed.process_group import ProcessGroup, join_process_group
from fastweight._errors import InputError
from fastweight._model.architectures import architecture_of, find_architecture, shape_on_base
from fastweight._model.building import build_network
from fastweight._model.network import Network, Weights
from fastweight._optim.precision import choose_precision
from fastweight._order.windows import Windows
from fastweight._plan import resuming, sizing
from fastweight._plan.counters import Counters
from fastweight._plan.hardware import Hardware
from fastweight._plan.plan import Plan
from fastweight._plan.preparation_limits import time_left, usual_cpu_work, warning_if_late
from fastweight._plan.recipe import Recipe
from fastweight._plan.run_file import RunFile, claim, has_spare
from fastweight._progress import Progress, log
from fastweight._recall.corpus_index import CorpusIndex, ensure_index
from fastweight._recall.ngram_index import spelling_of
from fastweight._recall.windows import WindowRecall
from fastweight._storage.checkpoint_folder import Checkpoint
from fastweight._storage.model_paths import open_weights
from fastweight._storage.run_folder import RunFolder
from fastweight._text.source import STDIN
from fastweight._tokens.token_cache import DamagedCacheError, TokenCache
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._train.best_model import BestFolder
from fastweight._train.conclusion import conclude
from fastweight._train.data_flags import with_data_flags_of
from fastweight._train.loop import Callback, Job, Trainer
from fastweight._train.metrics import require_tensorboard
from fastweight._train.run_summary import TrainResult, latest_checkpoint
from fastweight._train.run_tokens import given_tokenizer, open_corpus
from fastweight._train.train_step import PassTooLargeError
from fastweight._train.training_state import read_counters
from fastweight._train.validation import Validation, document_spans, sample_spans, spread_windows


@dataclasses.dataclass(frozen=True)
class Request:
    corpus: Sequence[str | Path]
    run: RunFolder
    settings: Settings
    progress: Progress
    started: float
    """When the command began, by `time.monotonic`."""
    callbacks: Sequence[Callback] = ()
    is_prepared: bool = False
    """Whether this command has claimed the run, and read the corpus into it."""

    @property
    def is_piped(self) -> bool:
        return STDIN in (*self.corpus, *(self.settings.val or ()))


class _Origin(NamedTuple):
    """The model of `--init-from`."""

    weights: Weights
    tokenizer: Tokenizer


def launch(request: Request) -> TrainResult:
    with (
        join_process_group(request.settings.rank_timeout) as group,
        group.working_on("the preparation"),
        contextlib.ExitStack() as stack,
    ):
        if not request.is_prepared:
            group.on_rank_zero(lambda: stack.enter_context(claim(request.run)), is_slow=True)
        check_tokens = False
        while True:
            try:
                return _train(request, group, check_tokens)
            except DamagedCacheError:  # Shards are checked as they are read, so at any step.
                if check_tokens or request.is_piped or not request.corpus:
                    raise
                check_tokens = True
            except PassTooLargeError as error:
                shrink = functools.partial(_store_smaller_passes, request.run, error.windows, group)
                if not group.on_rank_zero(shrink):
                    raise
                request = _without_a_pipe(request)
            gc.collect()  # The network is in reference cycles, and must make room for the next.
            # The time until now is in the checkpoint, or is lost as it would be to a kill.
            request = dataclasses.replace(request, started=time.monotonic())


def _store_smaller_passes(run: RunFolder, windows: int, group: ProcessGroup) -> bool:
    """For a run that could not repeat its batch in place. False if nothing is left to give up."""
    stored = RunFile.read(run)
    assert stored.plan is not None
    if (plan := sizing.with_smaller_passes(stored.plan, windows, group.world_size)) is None:
        return False
    log.warning(
        "Out of memory. Going on from the last checkpoint with a micro-batch of %d.",
        plan.micro_batch,
    )
    dataclasses.replace(stored, plan=plan).write(run)
    return True


def _without_a_pipe(request: Request) -> Request:
    """It cannot be read a second time, but its tokens are in the run."""
    if not request.is_piped:
        return request
    unset: dict[str, Any] = dict.fromkeys(request.settings.given("Data"))
    settings = dataclasses.replace(request.settings, **unset)
    return dataclasses.replace(request, corpus=(), settings=settings)


def _train(request: Request, group: ProcessGroup, check_tokens: bool) -> TrainResult:
    run, settings = request.run, request.settings
    on_rank_zero = functools.partial(group.on_rank_zero, is_slow=True)
    on_all_ranks = functools.partial(group.on_all_ranks, is_slow=True)
    stored = on_rank_zero(lambda: RunFile.read(run))
    is_preparing = stored.plan is None and group.is_rank_zero and not request.is_prepared
    seconds = settings.time if is_preparing else None
    with warning_if_late(seconds, request.started):
        checkpoint = on_rank_zero(lambda: latest_checkpoint(run))
        requested = settings if stored.plan is None else resuming.revise(stored.plan, settings)
        init_from = requested.init_from if checkpoint is None else None
        origin = on_all_ranks(lambda: _open_origin(init_from, settings) if init_from else None)
        hardware = on_all_ranks(lambda: _find_hardware(requested, origin, group))
        _require_one_kind_of_device(hardware, group)
        planned = on_rank_zero(
            lambda: (
                _plan_new_run(request, stored, origin, hardware, check_tokens)
                if stored.plan is None
                else _plan_resume(request, stored, checkpoint, hardware, check_tokens)
            )
        )
        plan = planned.plan
        assert plan is not None
        hardware = hardware.suited_to(plan, plan.network_shape, plan.window)
        index = None if plan.recall == "off" else _open_index(request, group)
        network = _build_network(plan, origin, hardware, group)
        origin = None  # Its weights have been copied, and would only take up memory or a file.
        job = on_all_ranks(lambda: _build_job(request, plan, network, index, group))
    trainer = Trainer(job, network, group, hardware.device, hardware.precision)
    if checkpoint is not None:
        trainer.resume(checkpoint)
    on_rank_zero(lambda: None if plan == stored.plan and has_spare(run) else planned.write(run))
    reason = trainer.run(request.started, request.progress, settings.stop_after)
    return conclude(run, plan, trainer.state, hardware, reason, group)


def _require_one_kind_of_device(hardware: Hardware, group: ProcessGroup) -> None:
    if all(group.all_max(hardware.device.type == "cpu", hardware.device.type != "cpu")):
        raise InputError(
            "Some of the processes have a GPU that works, and some have none. Mend or leave out "
            "those machines, or give --device cpu."
        )


def _find_hardware(
    requested: Plan | Settings, origin: _Origin | None, group: ProcessGroup
) -> Hardware:
    if requested.tensorboard:
        require_tensorboard()
    architecture = (
        architecture_of(origin.weights.shape) if origin else find_architecture(requested.arch)
    )
    device = group.device(name := requested.device or "auto")
    device = architecture.automatic_device(device) if name == "auto" else device
    return Hardware(
        device, choose_precision(requested.precision or "auto", device), group.world_size
    )


def _open_origin(path: str, settings: Settings) -> _Origin:
    return _Origin(*open_weights(Path(path), settings.tokenizer))


def _plan_new_run(
    request: Request,
    stored: RunFile,
    model: _Origin | None,
    hardware: Hardware,
    check_tokens: bool,
) -> RunFile:
    settings, tokenizer = request.settings, given_tokenizer(request.settings)
    fixed, init_seed = {}, None
    if model is not None:
        if tokenizer is not None and tokenizer.digest != model.tokenizer.digest:
            raise InputError("The model of --init-from has another tokenizer. Drop --tokenizer.")
        if model.tokenizer.start_token is None:
            raise InputError(
                f"The tokenizer of {settings.init_from} has no end-of-text token to put between "
                "documents. Train it further with `fastweight train-semantic`."
            )
        weights, tokenizer = model
        settings, fixed = sizing.adopt_shape(settings, weights.shape), vars(weights.shape)
        init_seed = weights.seed
        settings = with_data_flags_of(settings.init_from or "", request.corpus, settings, stored)
    elif settings.base is not None:
        shape = shape_on_base(settings.base)
        architecture, fixed = architecture_of(shape), vars(shape)
        settings = dataclasses.replace(settings, arch=architecture.name)
        tokenizer = architecture.own_tokenizer(shape)
    recipe = Recipe(
        settings, hardware.device.type, None, fixed, hardware.processes, hardware.default_work()
    )
    recipe.check()  # Before the slow part.
    smallest = recipe.shape(recipe.architecture.sizes(recipe.options)[0], 1, 0)
    hardware = hardware.suited_to(settings, smallest, recipe.window(smallest.d_model))
    left = time_left(settings.time or 0, request.started)
    speed = functools.cache(lambda: hardware.work_within(left) / left)  # It takes up to 2 s.

    def measured_work(seconds: float) -> float:
        return seconds * speed()

    if request.is_prepared and not check_tokens:
        cache = TokenCache.open(request.run.data)
    else:
        is_usual = hardware.device.type == "cpu" and hardware.processes == 1
        for_text = _within_time(recipe, request, usual_cpu_work if is_usual else measured_work)
        reading = (request.run, stored, request.corpus, for_text, tokenizer, request.progress)
        cache, stored = open_corpus(*reading, check=check_tokens)
    recipe = _within_time(recipe, request, measured_work)
    documents = "1 document" if cache.documents == 1 else f"{cache.documents:,} documents"
    log.info(
        f"Text:   {documents}, {cache.bytes:,} bytes; "
        f"{len(cache.train):,} tokens to train on and {len(cache.val):,} to validate on, "
        f"from a vocabulary of {cache.tokenizer.vocab_size:,}"
    )
    plan = dataclasses.replace(sizing.make_plan(recipe, cache, hardware), init_seed=init_seed)
    recipe.architecture.try_out(plan.network_shape)
    return dataclasses.replace(stored, plan=plan)


def _within_time(recipe: Recipe, request: Request, work_in: Callable[[float], float]) -> Recipe:
    if (seconds := request.settings.time) is None:
        return recipe
    return dataclasses.replace(recipe, work=work_in(time_left(seconds, request.started)))


def _plan_resume(
    request: Request,
    stored: RunFile,
    checkpoint: Checkpoint | None,
    hardware: Hardware,
    check_tokens: bool,
) -> RunFile:
    settings, before = request.settings, stored.plan
    assert before is not None
    recipe = Recipe(settings, hardware.device.type, None)
    shape = before.network_shape
    tokenizer = given_tokenizer(settings) or architecture_of(shape).own_tokenizer(shape)
    cache, stored = open_corpus(
        request.run, stored, request.corpus, recipe, tokenizer, request.progress, check=check_tokens
    )
    if cache.digest != before.data:
        raise InputError(
            f"The tokens in {request.run.data} are not those that this run began with. "
            "Restore that folder, or choose a new --out."
        )
    counters = Counters() if checkpoint is None else read_counters(checkpoint)
    windows = len(Windows(cache.train, before.window, before.seed))
    plan = resuming.extend(resuming.revise(before, settings), settings, counters, windows)
    hardware = hardware.suited_to(plan, shape, plan.window)
    plan = sizing.refit_micro_batch(plan, before, hardware, settings.micro_batch)
    return dataclasses.replace(stored, plan=plan)


def _build_network(
    plan: Plan, origin: _Origin | None, hardware: Hardware, group: ProcessGroup
) -> Network:
    on_all_ranks = functools.partial(group.on_all_ranks, is_slow=True)
    design = (
        plan.network_shape,
        plan.seed if plan.init_seed is None else plan.init_seed,
        plan.dropout,
    )
    if hardware.shards(plan.parallel) == 1:
        network = on_all_ranks(lambda: build_network(*design))
        keep_freed_memory()
    else:
        from fastweight._distributed import sharded  # FSDP takes seconds to import.

        keep_small_freed_blocks()
        network = on_all_ranks(lambda: sharded.build_sharded(*design, hardware.device))
        sharded.note_frozen_weights(network)
    if origin is not None:
        on_all_ranks(lambda: network.start_from(origin.weights, Path(plan.init_from or "")))
    return network


def _build_job(
    request: Request, plan: Plan, network: Network, index: CorpusIndex | None, group: ProcessGroup
) -> Job:
    run, cache = request.run, TokenCache.open(request.run.data)
    if plan.validation_windows is None:
        spans = document_spans(cache.val, network)
    else:
        spans = spread_windows(len(cache.val), plan.window, plan.validation_windows)
    if plan.validation_tokens is not None:
        spans = sample_spans(spans, plan.validation_tokens)
    windows = Windows(cache.train, plan.window, plan.seed)
    recall = None
    if index is not None:
        network.learn_spelling(spelling_of(cache.tokenizer.vocabulary))
        recall = WindowRecall(windows, index, spelling_of(cache.tokenizer.vocabulary), plan)
    corpus = index if plan.recall == "corpus" else None
    validation = Validation(cache.val, spans, cache.tokenizer.byte_lengths, corpus)
    best = BestFolder(run, plan, cache.tokenizer, group)
    return Job(run, plan, cache.tokenizer, windows, validation, best, request.callbacks, recall)


def _open_index(request: Request, group: ProcessGroup) -> CorpusIndex:
    """Rank 0 builds it if need be, while the others wait."""
    open_once = functools.cache(
        lambda: ensure_index(TokenCache.open(request.run.data), request.progress)
    )
    group.on_all_ranks(open_once if group.is_rank_zero else lambda: None, is_slow=True)
    return group.on_all_ranks(open_once, is_slow=True)
