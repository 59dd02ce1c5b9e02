"""What a run's end means for the user: a result, a warning or a failure."""

from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import FastweightError
from fastweight._optim.precision import Precision
from fastweight._plan.counters import Counters
from fastweight._plan.hardware import Hardware
from fastweight._plan.plan import Plan
from fastweight._progress import log
from fastweight._storage.run_folder import RunFolder
from fastweight._train.loop import MOST_SKIPS_IN_A_ROW, final_reason
from fastweight._train.run_summary import TrainResult
from fastweight._train.training_state import TrainingState


def conclude(
    run: RunFolder,
    plan: Plan,
    state: TrainingState,
    hardware: Hardware,
    reason: str,
    group: ProcessGroup,
) -> TrainResult:
    counters = state.counters
    is_finished = counters.is_logged and final_reason(plan, counters, state.stopping.stale)
    if reason == "non_finite":
        raise FastweightError(
            f"The loss or gradient was not finite in {MOST_SKIPS_IN_A_ROW} steps in a row, up to "
            f"step {counters.step}. None of them was applied, and the run is saved. "
            + _cure(hardware)
        )
    if counters.best_step is None and is_finished:
        raise FastweightError(
            f"The run ended at step {counters.step} with no model to keep: its validation loss was "
            "never finite. Start a new run with a lower --lr."
        )
    if is_finished and group.is_rank_zero:
        _warn_if_it_only_guesses(plan, counters)
    return TrainResult(
        run.path,
        counters.step,
        plan.parameters,
        *counters.best(),
        reason,
        counters.tokens_per_second(),
        plan.recall,
        plan.shape.get("base"),
    )


def _warn_if_it_only_guesses(plan: Plan, counters: Counters) -> None:
    step, best = counters.best()
    last = (counters.last_record or {}).get("val_loss", best)  # None if it was not finite.
    if best is not None and best >= plan.guessing_loss:
        log.warning(
            f"The model is no better than guessing: its validation loss is {best:.4g} nats per "
            f"token, and a uniform guess has {plan.guessing_loss:.4g}. It has diverged, or had too "
            "few steps. Start a new run with a lower --lr, or a longer one."
        )
    elif last is None or last >= plan.guessing_loss:
        log.warning(
            f"The run diverged after step {step:,}, whose model is the one kept. A "
            "new run with a lower --lr should give a better one."
        )


def _cure(hardware: Hardware) -> str:
    if hardware.precision is Precision.FP32:
        return "Start a new run with a lower --lr."
    return "Go on with --precision fp32, or start a new run with a lower --lr."
