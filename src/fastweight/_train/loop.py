"""The training loop: step, evaluate, save, and decide when to stop."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastweight._distributed.process_group import ProcessGroup
from fastweight._distributed.replica import Replica
from fastweight._model.architectures import architecture_of
from fastweight._model.network import Network
from fastweight._optim.precision import Precision
from fastweight._order.windows import Windows
from fastweight._plan.counters import Counters
from fastweight._plan.lr_schedule import rate_share
from fastweight._plan.plan import Plan
from fastweight._progress import Progress, log
from fastweight._storage.checkpoint_folder import Checkpoint
from fastweight._storage.checkpoint_store import CheckpointStore
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._train.best_model import BestModel
from fastweight._train.clock import Clock, advance_by_time
from fastweight._train.metrics import MetricsLog
from fastweight._train.process_settings import Interruption, deferred_signals, private_randomness
from fastweight._train.status_line import Status
from fastweight._train.train_step import TrainStep, finite_or_none
from fastweight._train.training_state import TrainingState
from fastweight._train.validation import Validation
from fastweight._train.window_recall import WindowRecall

# Enough for a dynamic loss scale to fall from its highest to its lowest.
MOST_SKIPS_IN_A_ROW = 25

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


def final_reason(plan: Plan, counters: Counters, stale_evaluations: int) -> str | None:
    """Why the run is over, or None if it is not."""
    # Replaying an extended run fills the batch that was its last, so it may need a step less.
    if plan.samples is not None and counters.samples >= plan.samples:
        return "epochs"
    if plan.steps is not None and counters.step >= plan.steps:
        return "steps" if plan.epochs is None else "epochs"
    if plan.steps is None and counters.position >= plan.stages[-1].end:
        return "time"
    if 0 < plan.patience <= stale_evaluations and counters.stages == len(plan.stages):
        return "patience"
    return None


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
        self._replica = Replica(network.to(device).train(), group, plan.parallel, device)
        self.state = TrainingState(network, plan, self._precision, len(job.windows), group)
        self._take_step = TrainStep(
            plan, self.state, job.windows, self._replica, group, device, self._precision, job.recall
        )
        self._rate_share = rate_share(plan)
        self._store = CheckpointStore(job.run.checkpoints, plan.keep_checkpoints)
        self._identity = {"tokenizer": job.tokenizer.digest, "corpus": plan.data}
        scoring_cost = architecture_of(network.shape).scoring_cost
        self._evaluation_tokens = scoring_cost * job.validation.tokens_read
        self._is_resumed = False
        self._metrics_log: MetricsLog | None = None
        self._clock = Clock(0, 0)

    def resume(self, checkpoint: Checkpoint) -> None:
        self._group.on_all_ranks(lambda: self.state.load(checkpoint, self._group, self._identity))
        self._is_resumed = True

    def run(self, started: float, progress: Progress, stop_after: int | None = None) -> str:
        """Train until there is a reason to stop, and return it. `started` is by time.monotonic."""
        counters = self.state.counters
        self._clock = Clock(started, counters.seconds)
        if reason := self._reason_to_stop(stop_after):
            log.info(
                "Nothing to train: the run is at step %d, and stopped by %s.", counters.step, reason
            )
            self._job.best.repair(self.state)
            return reason
        with contextlib.ExitStack() as stack:
            interruption = stack.enter_context(deferred_signals())
            stack.enter_context(private_randomness(self._device))
            self._begin(stack)
            update = stack.enter_context(progress.task("Training", 1.0))
            status = Status(self._plan, counters, self._metrics_log, update)
            while counters.stop_reason is None:
                self._iterate(status, interruption, stop_after)
            status.close()
        return counters.stop_reason

    def _begin(self, stack: contextlib.ExitStack) -> None:
        plan, counters = self._plan, self.state.counters
        counters.stop_reason = counters.pause_loss = counters.pause_without_corpus = None
        if counters.stages < len(plan.stages):
            counters.stages, self.state.stopping.stale = len(plan.stages), 0
        if self._is_resumed:
            log.info("Resuming from step %d.", counters.step)
        else:
            # From here on, a run without a checkpoint is a damaged one and not a new one.
            self._save()

        def open_metrics_log() -> None:
            self._metrics_log = MetricsLog(self._job.run, counters.step, plan.tensorboard)
            stack.callback(self._metrics_log.close)
            self._metrics_log.rewind(counters.metrics_bytes, counters.last_record)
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
        if (
            plan.time
            and not counters.step
            and counters.seconds > 0.75 * plan.time
            and self._metrics_log
        ):
            log.warning(
                "Starting and reading the text took %.0f s of the %g s, which leaves little for "
                "training. Run this again with a longer --time to go on.",
                counters.seconds,
                plan.time,
            )

    def _iterate(self, status: Status, interruption: Interruption, stop_after: int | None) -> None:
        plan, counters, clock = self._plan, self.state.counters, self._clock
        with clock.timing("step"):
            record = self._take_step(self._rate_share(counters.position))
        counters.training_seconds += clock.durations["step"]
        signal_number, is_save_due = self._agree(interruption)

        if counters.step % plan.eval_every == 0 or self._reason_to_stop(None):
            record |= self._evaluate(is_pause=False)
        counters.last_record = record
        counters.stop_reason = self._reason_to_stop(stop_after) or self._pause(
            record, signal_number
        )
        if counters.stop_reason and "val_loss" not in record and self._job.best.wants_pauses:
            record = record | self._evaluate(is_pause=True)
        if self._metrics_log is not None:
            counters.metrics_bytes = self._metrics_log.record(record)
            # Before the save, so that a kill can make a line come twice but never not at all.
            for callback in self._job.callbacks:
                callback(dict(record))
        status.show(record)

        if plan.checkpoint_every is not None:
            is_save_due = counters.step % plan.checkpoint_every == 0
        if is_save_due or counters.stop_reason:
            self._save()

    def _agree(self, interruption: Interruption) -> tuple[int, bool]:
        """Settle what each process sees differently, so that all of them make the same choices."""
        plan, counters, clock = self._plan, self.state.counters, self._clock
        evaluation_in_steps = self._evaluation_tokens / (counters.tokens / counters.step)
        signal_number, is_save_due, seconds, closing, micro_batch = self._group.all_max(
            interruption.number,
            clock.is_save_due(),
            clock.seconds(),
            clock.closing_seconds(evaluation_in_steps),
            -counters.micro_batch,
        )
        if plan.time is None:
            counters.position += 1
        else:
            spent, left = seconds - counters.seconds, plan.time - seconds - closing
            counters.position = advance_by_time(plan, counters.position, spent, left)
        counters.seconds, counters.micro_batch = seconds, int(-micro_batch)
        return int(signal_number), bool(is_save_due)

    def _reason_to_stop(self, stop_after: int | None) -> str | None:
        counters = self.state.counters
        pause = "stop_after" if stop_after is not None and counters.step >= stop_after else None
        return final_reason(self._plan, counters, self.state.stopping.stale) or pause

    def _pause(self, record: dict[str, Any], signal_number: int) -> str | None:
        if record["skipped"] and self.state.scaler.overflowed_in_a_row % MOST_SKIPS_IN_A_ROW == 0:
            return "non_finite"
        return signal.Signals(signal_number).name if signal_number else None

    def _evaluate(self, *, is_pause: bool) -> dict[str, float | None]:
        # Without gradients, several times a training pass's tokens fit in the same memory.
        at_once = 4 * self.state.counters.micro_batch * self._plan.window
        with self._clock.timing("evaluation"):
            with self._replica.whole(), self._precision.autocast(self._device):
                measured = self._job.validation.measure_both(
                    self.state.network, self._group, at_once
                )
            self._job.best.offer(self.state, measured, is_pause=is_pause)
        record = {
            "val_loss": finite_or_none(measured.loss),
            "val_bits_per_byte": finite_or_none(measured.per_byte / math.log(2)),
        }
        if measured.without_corpus is not None:
            record["val_loss_without_corpus"] = finite_or_none(measured.without_corpus)
        return record

    def _save(self) -> None:
        with self._clock.timing("save"):
            if self._metrics_log is not None:
                self._metrics_log.sync()
            self.state.save(self._store, self._group, self._identity)
        if self._metrics_log is not None:
            self._metrics_log.event(
                "save", self.state.counters.step, took=self._clock.durations["save"]
            )
