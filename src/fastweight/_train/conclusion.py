"""What a run's end means for the user: a result, a warning or a failure."""

from fastweight._model.architectures import recipe_type
from fastweight._optim.precision import Precision
from fastweight._progress import log
from fastweight._train.loop import Trainer
from fastweight._train.run_summary import DivergedError, TrainResult
from fastweight._train.stopping import MOST_SKIPS_IN_A_ROW, is_overfit


def conclude(trainer: Trainer, reason: str) -> TrainResult:
    run, plan, counters = trainer.job.run, trainer.job.plan, trainer.state.counters
    result = TrainResult(
        run.path,
        counters.step,
        plan.parameters,
        *counters.best(),
        reason,
        counters.tokens_per_second(),
        plan.recall,
        vars(plan.shape).get("base"),
    )
    if reason == "diverged":
        raise DivergedError(_explain_divergence(trainer), result)
    if is_overfit(counters) and trainer.group.is_rank_zero:
        log.warning(
            f"The corpus has too little text for a longer run: after step {result.best_step:,}, "
            "whose model is the one kept, the model only memorised it. "
            f"{recipe_type(plan.architecture).overfit_advice}."
        )
    elif plan.time is not None and reason == "epochs" and trainer.group.is_rank_zero:
        log.info(
            "The run has ended before its time, since more passes over this much text would teach "
            f"it little. {recipe_type(plan.architecture).overfit_advice}. "
            "To go on regardless, give --epochs or --steps."
        )
    elif (result.best_loss or 0) >= plan.guessing_loss and trainer.group.is_rank_zero:
        log.warning("The model is no better than guessing yet. Give it more --steps.")
    return result


def _explain_divergence(trainer: Trainer) -> str:
    plan, state = trainer.job.plan, trainer.state
    counters, cure = state.counters, "a new run with a lower --lr"
    if state.scaler.overflowed_in_a_row >= MOST_SKIPS_IN_A_ROW:
        is_half = trainer.precision is not Precision.FP32
        return (
            f"The loss or gradient was not finite in {MOST_SKIPS_IN_A_ROW} steps in a row, up to "
            f"step {counters.step}. None of them was applied, and the run is saved. "
            f"{'Go on with --precision fp32, or start' if is_half else 'Start'} {cure}."
        )
    step = counters.best()[0]
    loss, guess = (counters.last_record or {}).get("loss"), plan.guessing_loss
    if step or loss is None or counters.steps_astray:
        kept = f"The model of step {step:,} is kept" if step else "It has no model to keep"
        return (
            f"The run has diverged, and stopped at step {counters.step:,}: its loss is worse than "
            f"a uniform guess, which costs {guess:.3g} nats per token. {kept}. Start {cure}."
        )
    return (
        f"The run ended at step {counters.step:,} with no model to keep: its validation loss never "
        f"beat a uniform guess, which costs {guess:.3g} nats per token, and its last training loss "
        f"was {loss:.3g}. If that is much lower, give more text, or a --val that is more like it. "
        f"If not, give more --steps or --time, or start {cure}."
    )
