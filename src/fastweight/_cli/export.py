"""`fastweight export`."""

from pathlib import Path
from typing import Literal

from fastweight._cli.terminal import JsonFlag, show_json, show_result


def export(
    model: Path,
    /,
    *,
    format: Literal["hf", "axiom"],
    out: Path,
    tokenizer: Path | None = None,
    json: JsonFlag = False,
) -> None:
    """Write a model for Hugging Face transformers or the Axiom engine.

    Args:
        model: A run folder, a model folder or an Axiom .bin file.
        format: hf takes a ttt model, and axiom takes an axiom model.
        out: A new or empty folder.
        tokenizer: For an Axiom .bin file, a tokenizer.json in place of the one its sidecar names.
    """
    from fastweight._export.model_export import export_model

    files = export_model(model, format, out, tokenizer)
    if json:
        show_json({"format": format, "out": str(out), "files": files})
    else:
        show_result(f"Wrote {', '.join(files)} to {out}.")
