"""One update: draw a batch, gather its gradient over all processes, and apply it if it is sound."""

import contextlib
import copy
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight._distributed.gradient_exchange import GradientExchange
from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import FastweightError, PassTooLargeError
from fastweight._model.network import FusedPass
from fastweight._ops.head import IGNORED
from fastweight._ops.transfers import pinned, upload
from fastweight._optim.adamw import scale_rates
from fastweight._optim.precision import Precision
from fastweight._optim.step import (
    StepOutcome,
    accumulate_gradients,
    guarded_step,
    queue_guarded_step,
)
from fastweight._order.sampler import ResumableSampler
from fastweight._order.windows import Windows, derive_seed
from fastweight._plan.plan import Plan
from fastweight._progress import log
from fastweight._recall.lookup import Evidence
from fastweight._recall.windows import WindowRecall
from fastweight._train.stopping import note_loss
from fastweight._train.stray_tokens import add_strays
from fastweight._train.training_state import TrainingState

Sample = tuple[int, int]
"""An epoch, and the index of a window in it."""
UnreadRecord = Callable[[], dict[str, Any]]
"""Waits until the device has finished a step, and gives its line of metrics. Call it once."""


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    evidence: Evidence | None


class BatchFeed:
    def __init__(
        self, plan: Plan, windows: Windows, recall: WindowRecall | None, device: torch.device
    ) -> None:
        self._plan, self.windows, self._recall, self._device = plan, windows, recall, device
        self._worker: ThreadPoolExecutor | None = None
        self._coming: tuple[Sequence[Sample], Future[list[Tensor]]] | None = None

    @contextlib.contextmanager
    def prefetching(self) -> Iterator[None]:
        # Pinning memory starts CUDA on the thread's device, which in a new thread is the first.
        gpu = self._device.index if self._device.type == "cuda" else None
        start = None if gpu is None else lambda: torch.cuda.set_device(gpu)
        with ThreadPoolExecutor(1, "fastweight-prefetch", start) as self._worker:
            yield
        self._worker = self._coming = None

    @property
    def is_prefetching(self) -> bool:
        return self._worker is not None

    def take(self, samples: Sequence[Sample], then: Sequence[Sample]) -> MicroBatch:
        """With no samples, it is one window without targets. `then` will probably be taken next."""
        if self._worker is None:
            tensors = self._load(samples)
        else:
            if self._coming is None or self._coming[0] != samples:
                self._coming = samples, self._worker.submit(self._load, samples)
            loading = self._coming[1]
            self._coming = then, self._worker.submit(self._load, then)
            tensors = loading.result()
        inputs, targets, *found = (upload(each, self._device) for each in tensors)
        return MicroBatch(inputs, targets, Evidence(*found) if found else None)

    def _load(self, samples: Sequence[Sample]) -> list[Tensor]:
        windows = samples or [(0, 0)]
        inputs, targets = map(torch.from_numpy, self.windows.batch(windows))
        if self._plan.stray_share:
            add_strays(inputs.numpy(), windows, self._plan)
        if not samples:
            targets.fill_(IGNORED)
        evidence = () if self._recall is None else self._recall.evidence(windows)
        return [pinned(each, self._device) for each in (inputs, targets, *evidence)]


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has a type for it. The CPU's and MPS's allocators raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclasses.dataclass(frozen=True)
class TrainStep:
    plan: Plan
    state: TrainingState
    feed: BatchFeed
    exchange: GradientExchange
    group: ProcessGroup
    device: torch.device
    precision: Precision
    runs_ahead: bool
    """Whether the update is only queued, so that the next can be before this one is read."""

    def __call__(self, rate_share: float) -> UnreadRecord:
        plan, state, counters = self.plan, self.state, self.state.counters
        samples = self._draw(state.sampler, counters.samples)
        tokens = sum(self.feed.windows.target_count(index) for _, index in samples)
        loss = self._gather_gradient(samples, len(samples) if plan.last_token_only else tokens)
        scale_rates(state.optimizer, rate_share)
        loss_scale, read_outcome = state.scaler.factor, self._apply(loss)
        counters.step += 1
        counters.samples += len(samples)
        counters.tokens += tokens
        step, tokens, epoch = counters.step, counters.tokens, state.sampler.epoch

        def read() -> dict[str, Any]:
            value, outcome = read_outcome()
            if math.isfinite(value):
                note_loss(plan, counters, value)
            return {
                "step": step,
                "loss": finite_or_none(value),
                "lr": plan.lr * rate_share,
                "grad_norm": finite_or_none(outcome.grad_norm),
                "tokens": tokens,
                "epoch": epoch,
                "batch": zlib.crc32(repr(samples).encode()),
                "skipped": not outcome.applied,
                **({"clipped": outcome.clipped} if plan.clip_value else {}),
                "loss_scale": loss_scale,
                **update_counts(state.scaler.successful, state.scaler.overflowed),
            }

        return read

    def _apply(self, loss: Tensor) -> Callable[[], tuple[float, StepOutcome]]:
        plan, optimizer, scaler = self.plan, self.state.optimizer, self.state.scaler
        limits = {"clip_norm": plan.clip_norm or None, "clip_value": plan.clip_value or None}
        if self.runs_ahead:
            return queue_guarded_step(optimizer, scaler, loss=loss, **limits)
        value = loss.item()
        outcome = guarded_step(optimizer, scaler, loss=value, **limits)
        return lambda: (value, outcome)

    def _draw(self, sampler: ResumableSampler, drawn: int) -> list[Sample]:
        """A batch runs on into the next epoch: a short one would make a full, but noisy, update."""
        size = self.plan.batch_size
        if self.plan.samples is not None:
            size = min(size, self.plan.samples - drawn)
        samples: list[Sample] = []
        while len(samples) < size:
            if not sampler.remaining:
                sampler.start_epoch(sampler.epoch + 1)
            indices = sampler.take(size - len(samples))
            sampler.commit(len(indices))
            samples += [(sampler.epoch, index) for index in indices]
        return samples

    def _gather_gradient(self, samples: list[Sample], divisor: int) -> Tensor:
        """The loss of the whole batch. If one process runs out of memory, all start again."""
        while True:
            try:
                return self.group.on_all_ranks(lambda: self._try_passes(samples, divisor))
            except PassTooLargeError as error:
                if error.windows == 1 or self.exchange.is_lockstep:
                    raise
                self.state.counters.micro_batch = smaller = error.windows // 2
            self.state.network.zero_grad()
            if self.group.is_rank_zero:
                log.warning("Out of memory. Repeating the batch with a micro-batch of %d.", smaller)

    def _try_passes(self, samples: list[Sample], divisor: int) -> Tensor:
        parts = self._own_parts(samples)
        loss, failure = torch.zeros((), device=self.device), None
        self.exchange.begin_step(len(parts))
        self._seed_dropout()
        try:
            loss += self._accumulate(self._load(parts, len(samples)), divisor)
        except FastweightError as error:
            failure = error
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            busiest = math.ceil(len(samples) / self.group.world_size)
            failure = PassTooLargeError(min(self.state.counters.micro_batch, busiest))
        # Out here that exception is gone, and with it the tensors that its frames held.
        loss = self.exchange.finish(loss)
        if failure is not None:
            raise failure
        return loss

    def _accumulate(self, batches: Iterator[MicroBatch], divisor: int) -> Tensor | float:
        scaler = self.state.scaler
        if (fused := self._fused_pass) is None:
            return accumulate_gradients(self._summed_loss, batches, divisor, scaler)
        return sum(fused(*batch, scaler.factor / divisor).item() for batch in batches) / divisor

    @functools.cached_property
    def _fused_pass(self) -> FusedPass | None:
        """Chosen at the first step, when the network has been loaded and perhaps compiled."""
        if self.plan.last_token_only:
            return None
        return self.state.network.fused_pass(self.plan.window, self.precision.dtype)

    def _own_parts(self, samples: list[Sample]) -> list[list[Sample]]:
        """One for each pass. In lockstep, the last is empty if only other processes have more."""
        size, group = self.state.counters.micro_batch, self.group
        own = samples[group.rank :: group.world_size]
        count = len(samples[:: group.world_size] if self.exchange.is_lockstep else own)
        return [own[start : start + size] for start in range(0, count, size)]

    def _load(self, parts: list[list[Sample]], drawn: int) -> Iterator[MicroBatch]:
        following: list[list[Sample]] = []
        if self.feed.is_prefetching:
            drawn += self.state.counters.samples
            following = self._own_parts(self._draw(copy.copy(self.state.sampler), drawn))
        for index, part in enumerate(parts):
            self.exchange.begin_pass(is_last=index == len(parts) - 1)
            yield self.feed.take(part, then=[*parts, *following, []][index + 1])

    def _seed_dropout(self) -> None:
        seed = derive_seed("dropout", self.plan.seed, self.state.counters.step, self.group.rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _summed_loss(self, batch: MicroBatch) -> Tensor:
        with self.precision.autocast(self.device), self.exchange.calling():
            return self.state.network(
                batch.inputs,
                targets=batch.targets,
                last_target_only=self.plan.last_token_only,
                evidence=batch.evidence,
            )[0]


def update_counts(successful: int, overflowed: int) -> dict[str, float]:
    attempted = successful + overflowed
    return {
        "attempted": attempted,
        "successful": successful,
        "overflowed": overflowed,
        "success_rate": successful / max(1, attempted),
        "overflow_rate": overflowed / max(1, attempted),
    }
