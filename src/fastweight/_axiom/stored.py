"""Axiom's checkpoints as the commands meet them: as MODEL, and as a format of `export`."""

import math
from pathlib import Path

from fastweight._axiom.files import export_axiom, read_axiom, sidecar_path
from fastweight._errors import InputError
from fastweight._model.building import weights_digest
from fastweight._storage.model_folder import StoredModel
from fastweight._tokens.tokenizer import Tokenizer

_WINDOW = 128  # The sidecar does not record it, and Axiom's trainer allows no more.


def open_checkpoint(path: Path, tokenizer: Path | None) -> StoredModel | None:
    """None if the path has nothing to do with Axiom."""
    if (path / "model.bin").is_file():
        raise InputError(f"{path} holds an Axiom model. Give its file, {path / 'model.bin'}.")
    if not (path.is_file() and (path.suffix == ".bin" or sidecar_path(path).is_file())):
        return None
    network, tokenizer, sidecar = read_axiom(path, tokenizer)
    return StoredModel(
        network.eval(),
        Tokenizer.load(tokenizer, add_start_token=False),
        _WINDOW,
        weights_digest(network.stored_tensors()),
        sidecar.val_ce,
    )


def export(model: StoredModel, out: Path) -> None:
    loss = model.val_loss
    if loss is None:  # The sidecar needs a number. That of a blind guess claims nothing.
        loss = math.log(model.network.shape.vocab_size)
    export_axiom(model.network, model.tokenizer.to_json(), out, loss)
