"""Keeping the best model that a run has had."""

import functools
import shutil
from typing import Protocol

from fastweight._distributed.gathering import WholeTensors, streaming
from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import InputError
from fastweight._model.building import weights_digest
from fastweight._model.network import Network
from fastweight._plan.counters import Counters
from fastweight._plan.plan import Plan, may_stop_early
from fastweight._progress import log
from fastweight._storage.model_folder import read_model, save_model
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._train.stopping import has_ended_badly, useless_loss
from fastweight._train.training_state import TrainingState
from fastweight._train.validation import ValidationLoss


class BestModel(Protocol):
    wants_pauses: bool
    """Whether the model is also evaluated, and offered, when a run pauses between evaluations."""

    def offer(self, state: TrainingState, measured: ValidationLoss, *, is_pause: bool) -> None:
        """Take note of a validation loss. One from a pause must not change how the run ends."""

    def repair(self, state: TrainingState) -> None:
        """Make good any damage, when a run is opened that has nothing left to train."""

    def is_failure(self, counters: Counters) -> bool:
        """Whether a run that has reached its end counts as diverged."""


class BestFolder:
    """Keeps it in the run's best/, and in the state, from which that can be made again."""

    wants_pauses = True

    def __init__(
        self, run: RunFolder, plan: Plan, tokenizer: Tokenizer, group: ProcessGroup
    ) -> None:
        self._folder, self._plan, self._tokenizer, self._group = run.best, plan, tokenizer, group
        self._published_step: int | None = None

    def offer(self, state: TrainingState, measured: ValidationLoss, *, is_pause: bool) -> None:
        plan, counters, loss = self._plan, state.counters, measured.loss
        if not is_pause:
            state.stopping.update(
                loss, plan.patience > 0 and may_stop_early(plan, counters.position)
            )
        if loss < counters.loss_to_beat(useless_loss(plan)):
            if is_pause:
                counters.pause_loss, counters.pause_without_corpus = loss, measured.without_corpus
            else:
                counters.best_step, counters.best_loss = counters.step, loss
                counters.best_without_corpus = measured.without_corpus
                state.best_weights = None  # Or both would be in memory.
                state.best_weights = state.copy_weights()
        self._publish(state)

    def repair(self, state: TrainingState) -> None:
        if not self._group.on_rank_zero(lambda: self._is_damaged(state.network), is_slow=True):
            return
        if self._group.is_rank_zero and state.counters.best()[0] is not None:
            log.warning("Rebuilding the best model from the checkpoint: it is missing or damaged.")
        elif self._group.is_rank_zero and state.counters.stop_reason != "diverged":
            log.warning("%s has no whole model. Train further to get one.", self._folder)
        self._publish(state)

    def is_failure(self, counters: Counters) -> bool:
        return has_ended_badly(self._plan, counters)

    def _is_damaged(self, network: Network) -> bool:
        try:
            found = read_model(self._folder, on_demand=True).weights
            network.check_fit(found.tensors, found.frozen_digest, self._folder)
        except InputError:
            return True
        return (found.shape, found.seed) != (network.shape, network.seed)

    def _publish(self, state: TrainingState) -> None:
        step, loss = state.counters.best()
        if step is None and self._group.is_rank_zero:
            shutil.rmtree(self._folder, ignore_errors=True)  # That of a pause is forgotten.
        if step is None or step == self._published_step:
            return
        live = WholeTensors(state.network.stored_tensors())
        weights = live if state.counters.pause_loss is not None else state.best_weights
        assert weights is not None
        write = functools.partial(
            save_model,
            self._folder,
            state.network,
            self._tokenizer,
            self._plan.to_json(),
            step=step,
            loss=loss,
            loss_without_corpus=state.counters.best_loss_without_corpus(),
        )

        def publish(group: ProcessGroup) -> None:
            # The digest leads the file, so sharded weights are gathered twice.
            digest = weights_digest(weights) if group.is_rank_zero or weights.are_sharded else ""
            with streaming(weights, group, writers=1) as stream:
                if group.is_rank_zero:
                    write(weights=(stream, digest))

        def publish_on_all(group: ProcessGroup) -> None:
            group.on_all_ranks(lambda: publish(group))

        if weights is live or weights.are_sharded:  # Neither can be read while training goes on.
            state.saves.wait()
            publish_on_all(self._group)
        else:
            state.saves.submit(publish_on_all)
        self._published_step = step
