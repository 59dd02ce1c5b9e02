"""The trainer, keeping its best model in Axiom's three files instead of a model folder."""

from collections.abc import Callable
from pathlib import Path

import torch

from fastweight._axiom_trainer.axiom_recipe import MIN_IMPROVEMENT
from fastweight._axiom_trainer.workspace import Workspace
from fastweight._distributed.process_group import ProcessGroup
from fastweight._model.axiom import AxiomNetwork
from fastweight._optim.optimizer_state import optimizer_tensors, restore_optimizer
from fastweight._optim.precision import Precision
from fastweight._progress import log
from fastweight._storage.axiom.axiom_files import write_axiom, write_optimizer
from fastweight._train.loop import Job, Trainer
from fastweight._train.process_settings import Interruption
from fastweight._train.status_line import Status


class SemanticTrainer(Trainer):
    def __init__(
        self,
        job: Job,
        network: AxiomNetwork,
        device: torch.device,
        workspace: Workspace,
        tokenizer_path: Path,
        log_every: int,
    ) -> None:
        super().__init__(job, network, ProcessGroup(), device, Precision.FP32)
        self._network, self._workspace = network, workspace
        self._tokenizer_path, self._log_every = tokenizer_path, log_every

    def start_from(self, moments: dict[str, torch.Tensor], updates: int) -> None:
        """Take up the optimizer, the warm-up, the data and the loss to beat where they were."""
        state, record = self.state, self._workspace.record
        if moments:
            restore_optimizer(state.optimizer, moments)
        state.counters.position = updates
        state.sampler.commit(len(state.sampler.take(record.next_window)))
        state.stopping.best = record.loss

    def next_window(self) -> int:
        return -self.state.sampler.remaining % len(self._job.windows)

    def _iterate(self, status: Status, interruption: Interruption, stop_after: int | None) -> None:
        super()._iterate(status, interruption, stop_after)
        step = self.state.counters.last_record
        if step and self._log_every and step["step"] % self._log_every == 0 and not step["skipped"]:
            log.info("step {step}  loss {loss:.4f}  lr {lr:.3g}".format(**step))

    def _evaluate(self, keep: Callable[[float], None]) -> dict[str, float | None]:
        # A model taken at a pause could end up as the best, and the pause would change the result.
        is_pause = self.state.counters.stop_reason is not None
        return {} if is_pause else super()._evaluate(self._keep_in_files)

    def _keep_in_files(self, loss: float) -> None:
        self.state.stopping.update(loss)
        # After a kill the files can be ahead of the steps being repeated, so it is their loss
        # that has to be beaten, and not the best in the state.
        best = self._workspace.record.loss
        is_better = (float("inf") if best is None else best) - loss > MIN_IMPROVEMENT

        def write(weights: Path) -> None:
            last_token_only = self._plan.last_token_only
            write_axiom(weights, self._network, self._tokenizer_path, loss, last_token_only)
            write_optimizer(weights, optimizer_tensors(self.state.optimizer))

        if is_better:
            self._workspace.replace_files(write, loss=loss, next_window=self.next_window())
        step = self.state.counters.step
        log.info(
            f"Epoch {step / len(self._job.windows):.3g}, step {step:,}: validation loss "
            f"{loss:.4f}, {'saved' if is_better else 'no improvement'}"
        )

    def _repair_best(self) -> None:
        """The workspace has seen to that."""
