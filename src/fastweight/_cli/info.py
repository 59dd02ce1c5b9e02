"""`fastweight info`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from fastweight._cli.terminal import JsonFlag, show_json, show_result
from fastweight._storage.run_folder import RunFolder

if TYPE_CHECKING:
    from fastweight._plan.plan import Plan


def info(
    run: Annotated[Path, Parameter(help="A run folder.")], /, *, json: JsonFlag = False
) -> None:
    """Show where a run stands, as of its newest checkpoint."""
    from fastweight._plan.run_file import RunFile

    plan = RunFile.read(RunFolder(run)).plan
    facts = _facts(RunFolder(run), plan)
    if json:
        show_json(facts)
    elif plan is None:
        show_result("Training has not begun.")
    else:
        show_result("\n".join(f"{name:<12}{value}" for name, value in _rows(facts, plan).items()))


def _facts(run: RunFolder, plan: "Plan | None") -> dict[str, Any]:
    from fastweight._plan.counters import Counters
    from fastweight._train.train_step import update_counts
    from fastweight._train.training_state import latest_checkpoint, read_counters

    checkpoint = latest_checkpoint(run)
    counters = Counters() if checkpoint is None else read_counters(checkpoint)
    scaler = {} if checkpoint is None else checkpoint.state["scaler"]
    best_step, best_loss = counters.best()
    return {
        "step": counters.step,
        "parameters": plan and plan.parameters,
        "recall": plan and plan.recall,
        "best_step": best_step,
        "best_loss": best_loss,
        "best_loss_without_corpus": counters.best_loss_without_corpus(),
        "stop_reason": counters.stop_reason,
        "tokens": counters.tokens,
        "seconds": counters.seconds,
        "tokens_per_second": counters.tokens_per_second(),
        "loss_scale": scaler.get("factor"),
        **update_counts(scaler.get("successful", 0), scaler.get("overflowed", 0)),
        "settings": plan and plan.to_json(),
    }


def _rows(facts: dict[str, Any], plan: "Plan") -> dict[str, str]:
    best = facts["best_loss"]
    length = f"{plan.steps:,}" if plan.time is None else f"a run of {plan.time:g} s"
    return {
        "step": f"{facts['step']:,} of {length}",
        "stopped by": facts["stop_reason"] or "nothing yet: it is running, or was killed",
        "best loss": "none yet"
        if best is None
        else f"{best:.4f} nats per token, at step {facts['best_step']:,}",
        "model": f"{plan.network_label}, vocabulary {plan.shape.vocab_size:,}",
        "recall": facts["recall"],
        "parameters": f"{facts['parameters']:,}",
        "batch": f"{plan.batch_size}×{plan.window} tokens",
        "optimizer": f"{plan.optimizer} at {plan.lr:.2g}, {plan.schedule} schedule",
        "trained on": f"{facts['tokens']:,} tokens in {facts['seconds']:,.0f} s, "
        f"{facts['tokens_per_second']:,.0f} tokens/s",
        "updates": f"{facts['attempted']:,} attempted, {facts['successful']:,} successful "
        f"({facts['success_rate']:.1%}), {facts['overflowed']:,} overflowed "
        f"({facts['overflow_rate']:.1%})",
    }
