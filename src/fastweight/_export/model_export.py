"""Writing a model for another program."""

import math
import os
from pathlib import Path
from typing import Literal

from fastweight._errors import InputError
from fastweight._storage.axiom.axiom_files import export_axiom
from fastweight._storage.model_paths import open_model


def export_model(
    model: Path, format: Literal["hf", "axiom"], out: Path, tokenizer: Path | None = None
) -> list[str]:
    """Fill the new or empty folder `out`, and return the names of its files."""
    _check_place(out)
    stored = open_model(model, tokenizer)
    if format == "hf":
        from fastweight._export.hugging_face import export_hugging_face

        export_hugging_face(stored, out)
    else:
        loss = stored.val_loss
        if loss is None:  # The sidecar needs a number. That of a blind guess claims nothing.
            loss = math.log(stored.network.shape.vocab_size)
        export_axiom(stored.network, stored.tokenizer.to_json(), out, loss)
    return sorted(file.name for file in out.resolve().iterdir())


def _check_place(out: Path) -> None:
    # The folder is swapped in whole, which would leave the user's shell in a deleted one.
    if os.path.isdir(out) and out.samefile("."):
        raise InputError("Cannot export into the current folder. Give --out a new one.")
    for parent in out.parents:
        if os.path.exists(parent) and not parent.is_dir():
            raise InputError(f"{parent} is not a folder. Give --out another path.")
