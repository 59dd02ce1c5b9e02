"""`fastweight info`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fastweight._cli.terminal import JsonFlag, show_json, show_result


def info(
    run: Annotated[Path, Parameter(help="A run folder.")], /, *, json: JsonFlag = False
) -> None:
    """Show where a run stands, as of its newest checkpoint."""
    from fastweight._storage.run_folder import RunFolder
    from fastweight._train.run_summary import describe_run

    facts = describe_run(RunFolder(run))
    if json:
        show_json(facts)
    elif facts["settings"] is None:
        show_result("Training has not begun.")
    else:
        show_result("\n".join(f"{name:<12}{value}" for name, value in _rows(facts).items()))


def _rows(facts: dict[str, Any]) -> dict[str, str]:
    from fastweight._plan.plan import Plan

    plan, best = facts["settings"], facts["best_loss"]
    length = f"{plan['steps']:,}" if plan["time"] is None else f"a run of {plan['time']:g} s"
    return {
        "step": f"{facts['step']:,} of {length}",
        "stopped by": facts["stop_reason"] or "nothing yet: it is running, or was killed",
        "best loss": "none yet"
        if best is None
        else f"{best:.4f} nats per token, at step {facts['best_step']:,}",
        "model": f"{Plan.from_json(plan).network_label}, "
        f"vocabulary {plan['shape']['vocab_size']:,}",
        "recall": facts["recall"],
        "parameters": f"{facts['parameters']:,}",
        "batch": f"{plan['batch_size']}×{plan['window']} tokens",
        "optimizer": f"{plan['optimizer']} at {plan['lr']:.2g}, {plan['schedule']} schedule",
        "trained on": f"{facts['tokens']:,} tokens in {facts['seconds']:,.0f} s, "
        f"{facts['tokens_per_second']:,.0f} tokens/s",
        "updates": f"{facts['attempted']:,} attempted, {facts['successful']:,} successful "
        f"({facts['success_rate']:.1%}), {facts['overflowed']:,} overflowed "
        f"({facts['overflow_rate']:.1%})",
    }
