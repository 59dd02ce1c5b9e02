"""`fastweight export`."""

from pathlib import Path
from typing import Literal

from fastweight._cli.reading import SidecarTokenizer
from fastweight._cli.terminal import JsonFlag, show_json, show_result

_CONTENTS = {
    "corpus": " It holds the training text.",
    "document": " It holds no training text, and recalls only the document that it reads.",
    "off": "",
}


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
