"""Keeps the best model in Axiom's three files instead of a model folder."""

import dataclasses
from pathlib import Path

from fastweight._axiom.files import write_axiom, write_optimizer
from fastweight._axiom.network import AxiomNetwork
from fastweight._axiom.semantic.recipe import MIN_IMPROVEMENT
from fastweight._axiom.semantic.workspace import Workspace
from fastweight._optim.optimizer_state import optimizer_tensors
from fastweight._plan.counters import Counters
from fastweight._plan.plan import Plan
from fastweight._progress import log
from fastweight._train.divergence import hopeless_loss
from fastweight._train.training_state import TrainingState
from fastweight._train.validation import ValidationLoss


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
