"""`fastweight info`, `report` and `export`, which show or pass on what a run has made."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from fastweight._cli.flags import SidecarTokenizer
from fastweight._cli.terminal import JsonFlag, show_json, show_result, terminal_progress
from fastweight._storage.run_folder import RunFolder

if TYPE_CHECKING:
    from fastweight._plan.plan import Plan

_CONTENTS = {
    "corpus": " It holds the training text.",
    "document": " It holds no training text, and recalls only the document that it reads.",
    "off": "",
}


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
        "recall": plan.recall_label,
        "parameters": f"{facts['parameters']:,}",
        "batch": f"{plan.batch_size}×{plan.window} tokens",
        "optimizer": f"{plan.optimizer} at {plan.lr:.2g}, {plan.schedule} schedule",
        "trained on": f"{facts['tokens']:,} tokens in {facts['seconds']:,.0f} s, "
        f"{facts['tokens_per_second']:,.0f} tokens/s",
        "updates": f"{facts['attempted']:,} attempted, {facts['successful']:,} successful "
        f"({facts['success_rate']:.1%}), {facts['overflowed']:,} overflowed "
        f"({facts['overflow_rate']:.1%})",
    }


def report(
    *runs: Annotated[Path, Parameter(required=True)],
    out: Path | None = None,
    json: JsonFlag = False,
) -> None:
    """Write one self-contained HTML page about a run, finished or not, or compare several.

    Args:
        runs: Run folders.
        out: The page. By default report.html in the run, or comparison.html in the first one.
    """
    from fastweight._api.reporting import write_report

    page = write_report(runs, out, terminal_progress())
    if json:
        show_json({"out": str(page), "runs": [str(run) for run in runs]})
    else:
        show_result(str(page))


def export(
    model: Path,
    /,
    *,
    format: Literal["fastweight", "hf", "axiom"],
    out: Path,
    with_corpus: bool = False,
    tokenizer: SidecarTokenizer = None,
    json: JsonFlag = False,
) -> None:
    """Write a model to share, or for Hugging Face transformers or the Axiom engine.

    Args:
        model: A run folder, a model folder or an Axiom .bin file.
        format: fastweight writes a model folder. hf takes a ttt model, and axiom takes an
            axiom model.
        out: A new or empty folder.
        with_corpus: Include the training text, for recall. Whoever has the export can read it.
    """
    from fastweight._export.model_export import export_model

    files, recall = export_model(model, format, out, tokenizer, with_corpus)
    if json:
        show_json({"format": format, "out": str(out), "files": files, "recall": recall})
    else:
        show_result(f"Wrote {', '.join(files)} to {out}.{_CONTENTS[recall]}")
