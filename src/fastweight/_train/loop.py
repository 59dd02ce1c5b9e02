"""The training loop: step, evaluate, save, and decide when to stop."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fastweight._distributed.process_group import ProcessGroup
from fastweight._model.architectures import architecture_of
from fastweight._model.network import Network
from fastweight._ops.transfers import runs_ahead
from fastweight._optim.precision import Precision
from fastweight._order.windows import Windows
from fastweight._plan.counters import Counters
from fastweight._plan.lr_schedule import rate_share
from fastweight._plan.plan import Plan
from fastweight._progress import Progress, log
from fastweight._recall.windows import WindowRecall
from fastweight._save_schedule import SaveSchedule
from fastweight._storage.checkpoint_folder import Checkpoint
from fastweight._storage.checkpoint_store import CheckpointStore
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._train.batch_feed import BatchFeed
from fastweight._train.best_model import BestModel
from fastweight._train.clock import Clock, advance_by_time
from fastweight._train.compiling import uncompiled
from fastweight._train.device_setup import exchange_for, set_up_for
from fastweight._train.divergence import MOST_STEPS_ASTRAY, is_overfit
from fastweight._train.metrics import MetricsLog, check_finished_metrics
from fastweight._train.process_settings import (
    Interruption,
    deferred_signals,
)
from fastweight._train.status_line import Status
from fastweight._train.train_step import TrainStep, UnreadRecord
from fastweight._train.training_state import TrainingState
from fastweight._train.validation import Validation, ValidationSums, pass_limits

# Enough for a dynamic loss scale to fall from its highest to its lowest.
MOST_SKIPS_IN_A_ROW = 25
SECONDS_TO_EVALUATE = 5.0
"""After a signal. An evaluation that takes longer is left for the next start."""

Callback = Callable[[dict[str, Any]], object]
"""Takes a line of metrics.jsonl."""


@dataclasses.dataclass(frozen=True)
class Job:
    run: RunFolder
    plan: Plan
    tokenizer: Tokenizer
    windows: Windows
    validation: Validation
    best: BestModel
    callbacks: Sequence[Callback] = ()
    recall: WindowRecall | None = None


class _Requests(NamedTuple):
    """What signals and the clock ask of a process. What they ask of one, all do."""

    signal: float
    leave: float
    """Whether the signal was so long ago that no more time can go to evaluating."""
    save: float


def final_reason(plan: Plan, counters: Counters, stale_evaluations: int) -> str | None:
    """Why the run is over, or None if it is not."""
    if counters.steps_astray >= MOST_STEPS_ASTRAY:
        return "diverged"
    # Replaying an extended run fills the batch that was its last, so it may need a step less.
    if plan.samples is not None and counters.samples >= plan.samples:
        return "epochs"
    if plan.steps is not None and counters.step >= plan.steps:
        return "steps" if plan.epochs is None else "epochs"
    if plan.steps is None and counters.position >= plan.stages[-1].end:
        return "time"
    if counters.stages < len(plan.stages):
        return None
    if 0 < plan.patience <= stale_evaluations:
        return "patience"
    return "overfit" if plan.stops_if_overfit and is_overfit(counters) else None


class Trainer:
    def __init__(
        self,
        job: Job,
        network: Network,
        group: ProcessGroup,
        device: torch.device,
        precision: Precision,
    ) -> None:
        plan = job.plan
        self._job, self._plan, self._group, self._device = job, plan, group, device
        self._precision = precision
        self._runs_ahead = runs_ahead(device)
        self._exchange = exchange_for(network.to(device).train(), plan, group)
        self.state = TrainingState(network, plan, self._precision, len(job.windows), group)
        self._take_step = TrainStep(
            plan,
            self.state,
            job.windows,
            BatchFeed(job.windows, job.recall, device),
            self._exchange,
            group,
            device,
            precision,
            self._runs_ahead,
        )
        self._unread: UnreadRecord | None = None
        self._rate_share = rate_share(plan)
        self._store = CheckpointStore(job.run.checkpoints, plan.keep_checkpoints)
        self._identity = {"tokenizer": job.tokenizer.digest, "corpus": plan.data}
        scoring_cost = architecture_of(network.shape).scoring_cost
        self._evaluation_tokens = scoring_cost * job.validation.tokens_read
        self._is_resumed = False
        self._metrics_log: MetricsLog | None = None
        self._clock, self._saves = Clock(0, 0), SaveSchedule()
        self._interruption = Interruption()
        self._has_unsaved_work = False

    def resume(self, checkpoint: Checkpoint) -> None:
        self._group.on_all_ranks(lambda: self.state.load(checkpoint, self._identity), is_slow=True)
        self._is_resumed = True

    def run(self, started: float, progress: Progress, stop_after: int | None = None) -> str:
        """Train until there is a reason to stop, and return it. `started` is by time.monotonic."""
        counters = self.state.counters
        self._clock = Clock(started, counters.seconds)
        if counters.is_logged and (reason := self._reason_to_stop(stop_after)):
            log.info(
                "Nothing to train: the run is at step %d, and stopped by %s.", counters.step, reason
            )
            self._group.on_rank_zero(lambda: check_finished_metrics(self._job.run, counters))
            self._job.best.repair(self.state)
            return reason
        with contextlib.ExitStack() as stack:
            self._interruption = stack.enter_context(deferred_signals())
            stack.enter_context(set_up_for(self._take_step))
            self._begin(stack)
            update = stack.enter_context(progress.task("Training", 1.0))
            status = Status(self._plan, counters, self._metrics_log, update)
            while counters.stop_reason is None:
                # A checkpoint may be from the middle of a step, after its update.
                is_midway = not counters.is_logged and self._unread is None
                with self._group.working_on(f"step {counters.step + (not is_midway)}"):
                    requests = self._agree_on_requests() if is_midway else self._update(status)
                    if is_midway or not self._is_ordinary(requests, stop_after):
                        self._read_step()
                        self._finish_step(status, requests, stop_after)
            status.close()
        return counters.stop_reason

    def _begin(self, stack: contextlib.ExitStack) -> None:
        plan, counters = self._plan, self.state.counters
        counters.stop_reason = counters.pause_loss = counters.pause_without_corpus = None
        if self._is_resumed:
            log.info("Resuming from step %d.", counters.step)
        else:
            # From here on, a run without a checkpoint is a damaged one and not a new one.
            self._save()

        def open_metrics_log() -> None:
            self._metrics_log = MetricsLog(self._job.run, counters.next_to_log, plan.tensorboard)
            stack.callback(self._metrics_log.close)
            self._metrics_log.rewind(counters)
            self._metrics_log.event(
                "start",
                counters.step,
                processes=self._group.world_size,
                device=str(self._device),
                precision=str(self._precision),
                threads=torch.get_num_threads(),
            )

        self._group.on_rank_zero(open_metrics_log)
        counters.seconds = self._group.all_max(self._clock.seconds())[0]
        self._saves = SaveSchedule()

    def _update(self, status: Status) -> _Requests:
        """Take a step, and settle what each process sees differently so that all choose alike."""
        plan, counters, clock = self._plan, self.state.counters, self._clock
        if counters.stages < len(plan.stages):  # An extension begins with its patience whole.
            counters.stages, self.state.stopping.stale = len(plan.stages), 0
        with clock.timing("step"):
            earlier = self._unread
            self._unread = self._take_step(self._rate_share(counters.position))
            earlier_record = earlier and earlier()
        counters.training_seconds += clock.durations["step"]
        if earlier_record:
            self._log(earlier_record)
            status.show(earlier_record)
        counters.is_logged, self._has_unsaved_work = False, True
        if self._metrics_log is not None:
            self._metrics_log.mark(counters)

        evaluation_in_steps = self._evaluation_tokens / (counters.tokens / counters.step)
        seconds, closing, evaluation, *requests = self._group.all_max(
            clock.seconds(),
            clock.closing_seconds(evaluation_in_steps, self.state.saves.longest_seconds),
            clock.evaluation_seconds(evaluation_in_steps),
            *self._own_requests(),
        )
        is_evaluation_due = counters.step % plan.eval_every == 0
        if plan.time is None:
            counters.position += 1
        else:
            spent, left = seconds - counters.seconds, plan.time - seconds - closing
            counters.position = advance_by_time(plan, counters.position, spent, left)
            is_evaluation_due &= left > evaluation  # Or the last one would not fit after it.
        counters.seconds = seconds
        if is_evaluation_due or self._reason_to_stop(None):
            counters.evaluation = list(ValidationSums())
            if evaluation > SECONDS_TO_EVALUATE:  # A signal in it might not be heard in time.
                return _Requests(*requests)._replace(save=True)
        return _Requests(*requests)

    def _is_ordinary(self, requests: _Requests, stop_after: int | None) -> bool:
        """Whether nothing hangs on this step's outcome, so that the next may be queued first."""
        counters, scaler = self.state.counters, self.state.scaler
        return self._runs_ahead and not (
            any(requests)
            or counters.evaluation is not None
            or self._reason_to_stop(stop_after)
            or self._is_scheduled_to_save()
            or scaler.mode == "dynamic"
            or scaler.overflowed_in_a_row
            or counters.steps_astray
        )

    def _is_scheduled_to_save(self) -> bool:
        every = self._plan.checkpoint_every
        return every is not None and self.state.counters.step % every == 0

    def _read_step(self) -> None:
        if self._unread is not None:
            counters, started = self.state.counters, time.monotonic()
            counters.last_record, self._unread = self._unread(), None
            counters.training_seconds += time.monotonic() - started

    def _log(self, record: dict[str, Any]) -> None:
        if self._metrics_log is not None:
            self._metrics_log.record(record)
            for callback in self._job.callbacks:
                callback(dict(record))

    def _finish_step(self, status: Status, requests: _Requests, stop_after: int | None) -> None:
        """Evaluate, log and save as need be. Any stop saves first, for it may not get long."""
        counters = self.state.counters
        record = counters.last_record
        assert record is not None
        stop = self._reason_to_stop(stop_after) or self._pause(record, requests)
        if stop and (counters.evaluation is not None or self._job.best.wants_pauses):
            self._save_work()
        if counters.evaluation is not None:
            measured, requests = self._evaluate(requests, is_pause=False)
            if measured is None:
                counters.stop_reason = signal.Signals(int(requests.signal)).name
                self._save()
                return
            counters.last_record = record = record | measured
        reason = self._reason_to_stop(stop_after) or self._pause(record, requests)
        if reason and "val_loss" not in record and self._job.best.wants_pauses:
            record = record | (self._evaluate(requests, is_pause=True)[0] or {})

        if self._job.callbacks and "val_loss" in record:  # They may want to read best/.
            self.state.saves.wait()
        # Before the save, so that a kill can make a line come twice but never not at all.
        self._log(record)
        counters.is_logged, counters.stop_reason = True, reason
        status.show(record)
        if reason or requests.save or self._is_scheduled_to_save():
            self._save(may_go_on=not reason)

    def _own_requests(self) -> _Requests:
        number = self._interruption.poll()
        is_overdue = number and time.monotonic() > self._interruption.at + SECONDS_TO_EVALUATE
        is_save_due = self._plan.checkpoint_every is None and self._saves.is_due()
        # The next save raises the error of one that failed, on all processes together.
        return _Requests(number, is_overdue, is_save_due or self.state.saves.has_failed)

    def _agree_on_requests(self) -> _Requests:
        return _Requests(*self._group.all_max(*self._own_requests()))

    def _reason_to_stop(self, stop_after: int | None) -> str | None:
        counters = self.state.counters
        if reason := final_reason(self._plan, counters, self.state.stopping.stale):
            return "diverged" if self._job.best.is_failure(counters) else reason
        return "stop_after" if stop_after is not None and counters.step >= stop_after else None

    def _pause(self, record: dict[str, Any], requests: _Requests) -> str | None:
        if record["skipped"] and self.state.scaler.overflowed_in_a_row % MOST_SKIPS_IN_A_ROW == 0:
            return "diverged"
        return signal.Signals(int(requests.signal)).name if requests.signal else None

    def _evaluate(
        self, requests: _Requests, *, is_pause: bool
    ) -> tuple[dict[str, Any] | None, _Requests]:
        """Its fields of the metrics, or None if a signal cut it short; and the latest requests."""
        counters, validation = self.state.counters, self._job.validation
        sums = ValidationSums(*counters.evaluation or ())
        passes = pass_limits(
            self.state.network,
            counters.micro_batch * self._plan.window,
            is_batched=self._runs_ahead,
            is_lockstep=self._exchange.is_lockstep,
        )
        is_saved_for_signal = False
        with self._clock.timing("rest of an evaluation" if sums.spans else "evaluation"):
            while (measured := validation.result(sums)) is None:
                if not is_pause:
                    counters.evaluation = list(sums)
                    self._has_unsaved_work |= sums.spans > 0
                if requests.save or (requests.signal and not is_saved_for_signal):
                    self._save_work()
                    is_saved_for_signal = bool(requests.signal)
                if requests.leave:
                    log.info("The run is saved, and does not wait for its evaluation to end.")
                    return None, requests
                with uncompiled(), self._precision.autocast(self._device), self._exchange.scoring():
                    sums = validation.score_round(sums, self.state.network, self._group, passes)
                requests = self._agree_on_requests()
            self._job.best.offer(self.state, measured, is_pause=is_pause)
        counters.evaluation = None
        return measured.as_metrics(), requests

    def _save_work(self) -> None:
        if self._has_unsaved_work:
            self._save()

    def _save(self, *, may_go_on: bool = False) -> None:
        """If training `may_go_on`, it need not wait until the checkpoint is on the disk."""
        with self._clock.timing("save"), self._saves.saving():
            if self._metrics_log is not None:
                self._metrics_log.sync()
            self.state.save(self._store, self._identity)
            if not may_go_on:
                self.state.saves.wait()
        self._has_unsaved_work = False
        if self._metrics_log is not None:
            self._metrics_log.event(
                "save", self.state.counters.step, took=self._clock.durations["save"]
            )
