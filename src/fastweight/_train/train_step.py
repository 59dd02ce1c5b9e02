"""One update: draw a batch, gather its gradient over all processes, and apply it if it is sound."""

import dataclasses
import math
import zlib
from typing import Any

import torch
from torch import Tensor

from fastweight._distributed.process_group import ProcessGroup
from fastweight._distributed.replica import Replica
from fastweight._errors import FastweightError
from fastweight._ops.recall_lookup import Evidence
from fastweight._optim.named import scale_rates
from fastweight._optim.precision import Precision
from fastweight._optim.step import accumulate_gradients, guarded_step
from fastweight._order.windows import Windows, derive_seed
from fastweight._plan.plan import Plan
from fastweight._progress import log
from fastweight._train.training_state import TrainingState
from fastweight._train.window_recall import WindowRecall

Sample = tuple[int, int]
"""An epoch, and the index of a window in it."""
Batch = list[Tensor]
"""The inputs, the targets, and the tensors of any evidence."""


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
    windows: Windows
    replica: Replica
    group: ProcessGroup
    device: torch.device
    precision: Precision
    recall: WindowRecall | None = None

    def __call__(self, rate_share: float) -> dict[str, Any]:
        """Take the next step and return its line of metrics."""
        plan, state, counters, group = self.plan, self.state, self.state.counters, self.group
        samples = self._draw()
        tokens = sum(self.windows.target_count(index) for _, index in samples)
        # The processes' gradients are averaged, so each divides by its part of the global count.
        divisor = (len(samples) if plan.last_token_only else tokens) / group.world_size
        own_samples = samples[group.rank :: group.world_size]
        with self.replica.whole():
            own_loss = group.on_all_ranks(lambda: self._gather_gradient(own_samples, divisor))
            self.replica.average_gradients()
        self.replica.share_buffers()
        loss = group.all_sum(own_loss.item())[0] / group.world_size

        scale_rates(state.optimizer, rate_share)
        loss_scale = state.scaler.factor
        outcome = guarded_step(
            state.optimizer,
            state.scaler,
            loss=loss,
            clip_norm=plan.clip_norm or None,
            clip_value=plan.clip_value or None,
        )
        counters.step += 1
        counters.samples += len(samples)
        counters.tokens += tokens
        return {
            "step": counters.step,
            "loss": finite_or_none(loss),
            "lr": plan.lr * rate_share,
            "grad_norm": finite_or_none(outcome.grad_norm),
            "tokens": counters.tokens,
            "epoch": state.sampler.epoch,
            "batch": zlib.crc32(repr(samples).encode()),
            "skipped": not outcome.applied,
            **({"clipped": outcome.clipped} if plan.clip_value else {}),
            "loss_scale": loss_scale,
            **update_counts(state.scaler.successful, state.scaler.overflowed),
        }

    def _draw(self) -> list[Sample]:
        """A batch runs on into the next epoch: a short one would make a full, but noisy, update."""
        sampler, size = self.state.sampler, self.plan.batch_size
        if self.plan.samples is not None:
            size = min(size, self.plan.samples - self.state.counters.samples)
        samples: list[Sample] = []
        while len(samples) < size:
            if not sampler.remaining:
                sampler.start_epoch(sampler.epoch + 1)
            indices = sampler.take(size - len(samples))
            sampler.commit(len(indices))
            samples += [(sampler.epoch, index) for index in indices]
        return samples

    def _gather_gradient(self, samples: list[Sample], divisor: float) -> Tensor:
        counters = self.state.counters
        while True:
            size = min(counters.micro_batch, max(1, len(samples)))
            parts = (self._batch(samples[i : i + size]) for i in range(0, len(samples), size))
            self._seed_dropout()
            try:
                return accumulate_gradients(self._summed_loss, parts, divisor, self.state.scaler)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise FastweightError(
                        "Out of memory even with one window at a time. Free some memory and run "
                        "this again, or start a run with a smaller --window or --d-model."
                    ) from error
            # Out here the exception is gone, and with it the tensors that its frames held.
            self.state.network.zero_grad()
            counters.micro_batch = size // 2
            log.warning("Out of memory. Repeating the batch, %d windows at a time.", size // 2)

    def _batch(self, samples: list[Sample]) -> Batch:
        ids = map(torch.from_numpy, self.windows.batch(samples))
        evidence = () if self.recall is None else self.recall.evidence(samples)
        return [self._on_device(each) for each in (*ids, *evidence)]

    def _on_device(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor.to(self.device)
        # From pinned memory, the copy need not wait for the last update to finish.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def _seed_dropout(self) -> None:
        seed = derive_seed("dropout", self.plan.seed, self.state.counters.step, self.group.rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _summed_loss(self, batch: Batch) -> Tensor:
        inputs, targets, *found = batch
        evidence = Evidence(*found) if found else None
        last_only = self.plan.last_token_only
        with self.precision.autocast(self.device):
            return self.state.network(
                inputs, targets=targets, last_target_only=last_only, evidence=evidence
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
