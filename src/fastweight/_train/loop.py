"""The training loop: step, evaluate, save, and decide when to stop."""

import contextlib
import dataclasses
import enum
import signal
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastweight._distributed.gradient_exchange import GradientExchange, ReplicatedExchange
from fastweight._distributed.process_group import ProcessGroup
from fastweight._model.network import Network
from fastweight._ops.transfers import runs_ahead
from fastweight._optim.precision import Precision
from fastweight._optim.sharding import is_sharded
from fastweight._order.windows import Windows
from fastweight._plan.plan import Plan, rate_share
from fastweight._progress import Progress, log
from fastweight._recall.windows import WindowRecall
from fastweight._save_schedule import SaveSchedule
from fastweight._storage.checkpoint_store import Checkpoint, CheckpointStore
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._train.best_model import BestModel
from fastweight._train.clock import Clock, advance_by_time, least_training_seconds
from fastweight._train.compiling import compiled_blocks, uncompiled, wants_compiling
from fastweight._train.metrics import Callback, MetricsLog, Status, check_finished_metrics
from fastweight._train.process_settings import deferred_signals, private_randomness, using_tf32
from fastweight._train.stopping import MOST_SKIPS_IN_A_ROW, final_reason
from fastweight._train.train_step import BatchFeed, TrainStep, UnreadRecord
from fastweight._train.training_state import TrainingState
from fastweight._train.validation import Validation, ValidationSums, pass_limits

SECONDS_TO_EVALUATE = 5.0
"""After a signal. An evaluation that takes longer is left for the next start."""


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


class Phase(enum.Enum):
    """Of a step. Each is a method of the trainer, which gives the phase that comes next."""

    UPDATE = enum.auto()
    VALIDATE = enum.auto()
    """A checkpoint may be from here, in the middle of a step."""
    RECORD = enum.auto()
    STOPPED = enum.auto()


class _Requests(NamedTuple):
    """What signals and the clock ask of a process. What they ask of one, all do."""

    signal: float
    leave: float
    """Whether the signal was so long ago that no more time can go to evaluating."""
    save: float

    @property
    def signal_name(self) -> str | None:
        return signal.Signals(int(self.signal)).name if self.signal else None


class Trainer:
    def __init__(
        self,
        job: Job,
        network: Network,
        group: ProcessGroup,
        device: torch.device,
        precision: Precision,
    ) -> None:
        self.job, self.group, self.precision = job, group, precision
        self._plan = plan = job.plan
        self._device, self._runs_ahead = device, runs_ahead(device)
        self._exchange = _exchange_for(network.to(device).train(), plan, group)
        self.state = TrainingState(network, plan, precision, len(job.windows), group)
        feed = BatchFeed(plan, job.windows, job.recall, device)
        self._take_step = TrainStep(
            plan, self.state, feed, self._exchange, group, device, precision, self._runs_ahead
        )
        self._rate_share = rate_share(plan)
        self._store = CheckpointStore(job.run.checkpoints, plan.keep_checkpoints)
        self._identity = {"tokenizer": job.tokenizer.digest, "corpus": plan.data}
        self._evaluation_tokens = plan.architecture.scoring_cost * job.validation.tokens_read
        self._unread: UnreadRecord | None = None
        self._has_unsaved_work = True
        self._metrics_log: MetricsLog | None = None

    def resume(self, checkpoint: Checkpoint) -> None:
        self.group.on_all_ranks(lambda: self.state.load(checkpoint, self._identity), is_slow=True)
        self._has_unsaved_work = False

    def run(self, started: float, progress: Progress, stop_after: int | None = None) -> str:
        """Train until there is a reason to stop, and return it. `started` is by time.monotonic."""
        counters = self.state.counters
        self._clock, self._stop_after = Clock(started, counters.seconds), stop_after
        if counters.is_logged and (reason := self._reason_to_stop()):
            log.info(
                "Nothing to train: the run is at step %d, and stopped by %s.", counters.step, reason
            )
            self.group.on_rank_zero(lambda: check_finished_metrics(self.job.run, counters))
            self.job.best.repair(self.state)
            return reason
        phases = {
            Phase.UPDATE: self._update,
            Phase.VALIDATE: self._validate,
            Phase.RECORD: self._record,
        }
        with contextlib.ExitStack() as stack:
            self._interruption = stack.enter_context(deferred_signals())
            self._set_up_device(stack)
            phase = self._begin(stack)
            update = stack.enter_context(progress.task("Training", 1.0))
            self._status = Status(self._plan, counters, self._metrics_log, update)
            while phase is not Phase.STOPPED:
                with self.group.working_on(f"step {counters.step + (phase is Phase.UPDATE)}"):
                    phase = phases[phase]()
            self._status.close()
        assert counters.stop_reason is not None
        return counters.stop_reason

    def _set_up_device(self, stack: contextlib.ExitStack) -> None:
        """All that lasts only while steps are taken: process settings, threads and graphs."""
        stack.enter_context(private_randomness(self._device))
        if self._device.type == "cuda" and self.precision is not Precision.FP32:
            stack.enter_context(using_tf32())
        if self._runs_ahead:
            stack.enter_context(self._take_step.feed.prefetching())
            stack.enter_context(self.state.saves.in_background())
        if wants_compiling(self._plan, self._device, self.group.world_size):
            stack.enter_context(compiled_blocks(self._take_step))

    def _begin(self, stack: contextlib.ExitStack) -> Phase:
        plan, counters = self._plan, self.state.counters
        counters.stop_reason = counters.pause_loss = counters.pause_without_corpus = None
        self._saves = SaveSchedule()
        if self._has_unsaved_work:
            self._save()  # From here on, a run without a checkpoint is a damaged one, and not new.
        else:
            log.info("Resuming from step %d.", counters.step)

        def open_metrics_log() -> None:
            self._metrics_log = MetricsLog(self.job.run, counters.next_to_log, plan.tensorboard)
            stack.callback(self._metrics_log.close)
            self._metrics_log.rewind(counters)
            self._metrics_log.event(
                "start",
                counters.step,
                processes=self.group.world_size,
                device=str(self._device),
                precision=str(self.precision),
                threads=torch.get_num_threads(),
            )

        self.group.on_rank_zero(open_metrics_log)
        counters.seconds = self.group.all_max(self._clock.seconds())[0]
        self._saves = SaveSchedule()
        self._agree_on_requests()
        return Phase.UPDATE if counters.is_logged else Phase.VALIDATE

    def _update(self) -> Phase:
        """Take a step. Beside a GPU it is only queued, and the one before it is read meanwhile."""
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
            self._status.show(earlier_record)
        counters.is_logged, self._has_unsaved_work = False, True
        if self._metrics_log is not None:
            self._metrics_log.mark(counters)
        self._advance_schedule()
        if self._may_run_ahead():
            return Phase.UPDATE
        started = time.monotonic()
        counters.last_record, self._unread = self._unread(), None
        counters.training_seconds += time.monotonic() - started
        return Phase.VALIDATE

    def _validate(self) -> Phase:
        """Do the step's scheduled evaluation, if it has one."""
        counters = self.state.counters
        if counters.evaluation is None:
            return Phase.RECORD
        if self._reason_to_stop() or self._reason_to_pause():
            self._save_work()  # First, for the process may not get long.
        if (measured := self._evaluate(is_pause=False)) is None:
            counters.stop_reason = self._requests.signal_name
            self._save()
            return Phase.STOPPED
        counters.last_record = self._last_record() | measured
        return Phase.RECORD

    def _record(self) -> Phase:
        """Log the step, and save if need be. A model that stops here is evaluated first."""
        counters, record = self.state.counters, self._last_record()
        reason = self._reason_to_stop() or self._reason_to_pause()
        if reason and "val_loss" not in record and self.job.best.wants_pauses:
            self._save_work()
            record = record | (self._evaluate(is_pause=True) or {})
        if self.job.callbacks and "val_loss" in record:  # They may want to read best/.
            self.state.saves.wait()
        # Before the save, so that a kill can make a line come twice but never not at all.
        self._log(record)
        counters.is_logged, counters.stop_reason = True, reason
        self._status.show(record)
        if reason or self._requests.save or self._is_scheduled_to_save():
            self._save(may_go_on=not reason)
        return Phase.STOPPED if reason else Phase.UPDATE

    def _advance_schedule(self) -> None:
        """Settle what each process sees differently, so that all choose alike."""
        plan, counters, clock = self._plan, self.state.counters, self._clock
        evaluation_in_steps = self._evaluation_tokens / (counters.tokens / counters.step)
        seconds, owed, closing, evaluation, *requests = self.group.all_max(
            clock.seconds(),
            least_training_seconds(plan) - counters.training_seconds,
            clock.closing_seconds(evaluation_in_steps, self.state.saves.longest_seconds),
            clock.evaluation_seconds(evaluation_in_steps),
            *self._own_requests(),
        )
        self._requests = _Requests(*requests)
        is_evaluation_due = counters.step % plan.eval_every == 0
        if plan.time is None:
            counters.position += 1
        else:
            spent, left = seconds - counters.seconds, max(owed, plan.time - seconds - closing)
            counters.position = advance_by_time(plan, counters.step, counters.position, spent, left)
            is_evaluation_due &= left > evaluation  # Or the last one would not fit after it.
        counters.seconds = seconds
        if is_evaluation_due or final_reason(plan, counters, self.state.stopping.stale):
            counters.evaluation = list(ValidationSums())
            if evaluation > SECONDS_TO_EVALUATE:  # A signal in it might not be heard in time.
                self._requests = self._requests._replace(save=True)

    def _may_run_ahead(self) -> bool:
        """Whether nothing hangs on this step's outcome, so that the next may be queued first."""
        counters, scaler = self.state.counters, self.state.scaler
        return self._runs_ahead and not (
            any(self._requests)
            or counters.evaluation is not None
            or self._reason_to_stop()
            or self._is_scheduled_to_save()
            or scaler.mode == "dynamic"
            or scaler.overflowed_in_a_row
            or counters.steps_astray
        )

    def _is_scheduled_to_save(self) -> bool:
        every = self._plan.checkpoint_every
        return every is not None and self.state.counters.step % every == 0

    def _last_record(self) -> dict[str, Any]:
        assert self.state.counters.last_record is not None
        return self.state.counters.last_record

    def _log(self, record: dict[str, Any]) -> None:
        if self._metrics_log is not None:
            self._metrics_log.record(record)
            for callback in self.job.callbacks:
                callback(dict(record))

    def _own_requests(self) -> _Requests:
        number = self._interruption.poll()
        is_overdue = number and time.monotonic() > self._interruption.at + SECONDS_TO_EVALUATE
        is_save_due = self._plan.checkpoint_every is None and self._saves.is_due()
        # The next save raises the error of one that failed, on all processes together.
        return _Requests(number, is_overdue, is_save_due or self.state.saves.has_failed)

    def _agree_on_requests(self) -> None:
        self._requests = _Requests(*self.group.all_max(*self._own_requests()))

    def _reason_to_stop(self) -> str | None:
        counters, last_step = self.state.counters, self._stop_after
        if reason := final_reason(self._plan, counters, self.state.stopping.stale):
            return "diverged" if self.job.best.is_failure(counters) else reason
        return "stop_after" if last_step is not None and counters.step >= last_step else None

    def _reason_to_pause(self) -> str | None:
        skips = self.state.scaler.overflowed_in_a_row
        is_stuck = self._last_record()["skipped"] and skips % MOST_SKIPS_IN_A_ROW == 0
        return "diverged" if is_stuck else self._requests.signal_name

    def _evaluate(self, *, is_pause: bool) -> dict[str, Any] | None:
        """Its fields of the metrics, or None if a signal cut it short."""
        counters, validation = self.state.counters, self.job.validation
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
                requests = self._requests
                if requests.save or (requests.signal and not is_saved_for_signal):
                    self._save_work()
                    is_saved_for_signal = bool(requests.signal)
                if requests.leave:
                    log.info("The run is saved, and does not wait for its evaluation to end.")
                    return None
                with uncompiled(), self.precision.autocast(self._device), self._exchange.scoring():
                    sums = validation.score_round(sums, self.state.network, self.group, passes)
                self._agree_on_requests()
            self.job.best.offer(self.state, measured, is_pause=is_pause)
        counters.evaluation = None
        return measured.as_metrics()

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


def _exchange_for(network: Network, plan: Plan, group: ProcessGroup) -> GradientExchange:
    if any(map(is_sharded, network.parameters())):
        from fastweight._distributed.sharded import ShardedExchange  # FSDP takes seconds to import.

        return ShardedExchange(network, plan.keeps_whole_gradient)
    return GradientExchange() if group.world_size == 1 else ReplicatedExchange(network)
