"""The third phase of a run: its plan, new or revised, and the trainer that will follow it."""

import dataclasses
import functools
from pathlib import Path

from fastweight._allocator import keep_freed_memory, keep_small_freed_blocks
from fastweight._distributed.process_group import ProcessGroup
from fastweight._model.building import build_network
from fastweight._model.kernel_check import drop_faulty_kernels
from fastweight._model.network import Network
from fastweight._order.windows import Windows
from fastweight._plan import resuming, sizing
from fastweight._plan.counters import Counters
from fastweight._plan.hardware import Hardware
from fastweight._plan.plan import Plan
from fastweight._plan.run_file import RunFile, has_spare
from fastweight._progress import log
from fastweight._recall.spelling import spelling_of
from fastweight._recall.windows import WindowRecall
from fastweight._storage.checkpoint_store import Checkpoint
from fastweight._storage.model_paths import open_origin
from fastweight._storage.run_folder import RunFolder
from fastweight._text.wording import counted
from fastweight._tokens.token_cache import TokenCache
from fastweight._train.best_model import BestFolder
from fastweight._train.loop import Job, Trainer
from fastweight._train.prepare import Prepared
from fastweight._train.resolve import Intent, Request
from fastweight._train.training_state import latest_checkpoint, read_counters
from fastweight._train.validation import Validation, document_spans, sample_spans, spread_windows


def plan_trainer(intent: Intent, prepared: Prepared, group: ProcessGroup) -> Trainer:
    """The plan is stored last, so that one which cannot be carried out changes nothing."""
    run, stored = intent.request.run, prepared.run_file
    on_rank_zero = functools.partial(group.on_rank_zero, is_slow=True)
    on_all_ranks = functools.partial(group.on_all_ranks, is_slow=True)
    if intent.hardware.device.type == "cpu":
        on_all_ranks(drop_faulty_kernels)
    checkpoint = on_rank_zero(lambda: latest_checkpoint(run))
    plan = on_rank_zero(
        lambda: (
            _new_plan(intent, prepared.cache)
            if stored.plan is None
            else _revised_plan(intent, stored.plan, prepared.cache, checkpoint)
        )
    )
    hardware = intent.hardware.suited_to(plan, plan.shape, plan.window)
    network = _build_network(plan, hardware, group)
    is_automatic = plan.precision == "auto" and hardware.device.type == "cpu"
    on_all_ranks(lambda: network.get_ready(plan.may_quantise and is_automatic))
    if checkpoint is None and (origin := plan.init_from) is not None:
        on_all_ranks(lambda: _start_from(intent, Path(origin), network))
    job = on_all_ranks(lambda: _build_job(intent.request, plan, prepared, network, group))
    trainer = Trainer(job, network, group, hardware.device, hardware.precision)
    if checkpoint is not None:
        trainer.resume(checkpoint)
    planned = dataclasses.replace(stored, plan=plan)
    on_rank_zero(lambda: None if planned == stored and has_spare(run) else planned.write(run))
    return trainer


def store_smaller_passes(run: RunFolder, windows: int, processes: int) -> bool:
    """For a run that could not repeat its batch in place. False if nothing is left to give up."""
    stored = RunFile.read(run)
    assert stored.plan is not None
    if (plan := sizing.with_smaller_passes(stored.plan, windows, processes)) is None:
        return False
    log.warning(
        "Out of memory. Going on from the last checkpoint with a micro-batch of %d.",
        plan.micro_batch,
    )
    dataclasses.replace(stored, plan=plan).write(run)
    return True


def _new_plan(intent: Intent, cache: TokenCache) -> Plan:
    log.info(
        f"Text:   {counted(cache.documents, 'document')}, {cache.bytes:,} bytes; "
        f"{len(cache.train):,} tokens to train on and {len(cache.val):,} to validate on, "
        f"from a vocabulary of {cache.tokenizer.vocab_size:,}"
    )
    plan = sizing.make_plan(intent.timed_recipe(), cache, intent.hardware)
    plan.architecture.try_out(plan.shape)
    return dataclasses.replace(
        plan, init_seed=intent.origin.weights.seed if intent.origin else None
    )


def _revised_plan(
    intent: Intent, before: Plan, cache: TokenCache, checkpoint: Checkpoint | None
) -> Plan:
    settings = intent.request.settings
    counters = Counters() if checkpoint is None else read_counters(checkpoint)
    windows = len(Windows(cache.train, before.window, before.seed))
    plan = resuming.extend(resuming.revise(before, settings), settings, counters, windows)
    hardware = intent.hardware.suited_to(plan, plan.shape, plan.window)
    return sizing.refit_micro_batch(plan, before, hardware, settings.micro_batch)


def _build_network(plan: Plan, hardware: Hardware, group: ProcessGroup) -> Network:
    design = plan.shape, plan.seed if plan.init_seed is None else plan.init_seed, plan.dropout
    if hardware.shards(plan.parallel) == 1:
        network = group.on_all_ranks(lambda: build_network(*design), is_slow=True)
        keep_freed_memory()
        return network
    from fastweight._distributed import sharded  # FSDP takes seconds to import.

    keep_small_freed_blocks()
    build = functools.partial(sharded.build_sharded, *design, hardware.device)
    network = group.on_all_ranks(build, is_slow=True)
    sharded.note_frozen_weights(network)
    return network


def _start_from(intent: Intent, path: Path, network: Network) -> None:
    """A run that was killed before its first checkpoint has a plan, and still needs its origin."""
    origin = intent.origin or open_origin(path, intent.request.settings.tokenizer)
    network.start_from(origin.weights, path)
    intent.origin = None  # Its weights would only take up memory, or a file.


def _build_job(
    request: Request, plan: Plan, prepared: Prepared, network: Network, group: ProcessGroup
) -> Job:
    _, cache, index = prepared
    if plan.validation_windows is None:
        spans = document_spans(cache.val, network)
    else:
        spans = spread_windows(len(cache.val), plan.window, plan.validation_windows)
    if plan.validation_tokens is not None:
        spans = sample_spans(spans, plan.validation_tokens)
    windows, recall = Windows(cache.train, plan.window, plan.seed), None
    if index is not None and plan.recall_spec:
        network.learn_spelling(spelling := spelling_of(cache.tokenizer.vocabulary))
        recall = WindowRecall(
            windows,
            index,
            plan.recall_spec,
            spelling,
            start_token=plan.shape.start_token,
            seed=plan.seed,
            sees_corpus=plan.recall == "corpus",
            echo_tokens=plan.echo_tokens,
            echo_one_in=plan.echo_one_in,
        )
    corpus = index if plan.recall == "corpus" else None
    validation = Validation(cache.val, spans, cache.tokenizer.byte_lengths, corpus)
    best = BestFolder(request.run, plan, cache.tokenizer, group)
    return Job(
        request.run, plan, cache.tokenizer, windows, validation, best, request.callbacks, recall
    )
