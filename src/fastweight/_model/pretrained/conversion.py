"""Quantises a base once, checks the result against transformers, and keeps it in a cache."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fastweight._errors import FastweightError
from fastweight._files import (
    PRIVATE_FOLDER,
    explain_write_errors,
    file_sha256,
    rename,
    staging_path,
)
from fastweight._model.pretrained.base_files import BaseFiles, PretrainedShape
from fastweight._model.pretrained.base_loading import load_causal_model
from fastweight._model.pretrained.quantised_llama import QuantisedLlama, quantise_llama
from fastweight._model.pretrained.token_tree import TokenTree
from fastweight._model.pretrained.transformers_base import TransformersBase
from fastweight._progress import log

_LAYOUT = 1
"""It is part of a file's name, so a release with another one converts the base again."""
_KEPT_BASES, _STALE_SECONDS = 3, 3600
_MOST_DIVERGENCE = 0.03
"""In nats per token. A sound conversion stays far below it, and a wrong one far above."""
_PROBE = '''The ferry left at dusk, and by the time it reached the island the rain had stopped.

def mean(values):
    """Return the average of a list of numbers."""
    return sum(values) / len(values)

for (int i = 0; i < count; i++) { total += prices[i] * 1.25; }
'''


class InexactError(FastweightError):
    """Quantising would change the base's predictions too much."""


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("fastweight", appauthor=False) / "bases"


def load_quantised(files: BaseFiles, shape: PretrainedShape) -> QuantisedLlama:
    """A file is named by the hashes of its base and of itself, so a damaged one is made again."""
    folder, stem = cache_folder(), f"{shape.base_sha256[:32]}-{_LAYOUT}-"
    for path in folder.glob(f"{stem}*.safetensors"):
        with contextlib.suppress(OSError):  # Another process may be removing it.
            if path.stem == stem + file_sha256(path)[:32]:
                return _opened(path)
            path.unlink()
    log.info("Quantising %s. That is done once, and kept in %s.", shape.base, folder)
    tensors = _converted(files, shape)
    try:
        return _opened(_keep(tensors, folder, stem))
    except (FastweightError, OSError, safetensors.SafetensorError) as error:
        log.warning("The quantised base could not be kept, so it will be made again. %s", error)
        return QuantisedLlama(tensors)


def _opened(path: Path) -> QuantisedLlama:
    with contextlib.suppress(OSError):
        os.utime(path)
    return QuantisedLlama(safetensors.torch.load_file(path))


@torch.no_grad()
def _converted(files: BaseFiles, shape: PretrainedShape) -> dict[str, Tensor]:
    model = load_causal_model(files)
    exact = TransformersBase(model, shape)
    tensors = quantise_llama(model, shape.context) | {"opener": exact.opening.tokens}
    probe = torch.tensor(files.tokenizer().encode(_PROBE)[: shape.context - 1])
    expected = exact.logits(exact.read(None, probe)[0]).log_softmax(-1)
    quantised, text = QuantisedLlama(tensors), np.append(exact.opening.tokens, probe)
    hidden = TokenTree(quantised, shape.context).hidden([text], [len(expected)])
    found = quantised.logits(hidden)[:, : shape.vocab_size].log_softmax(-1)
    divergence = float((expected.exp() * (expected - found)).sum(-1).mean())
    if not divergence <= _MOST_DIVERGENCE:
        raise InexactError(f"quantised, it would be off by {divergence:.2g} nats per token")
    return tensors


def _keep(tensors: dict[str, Tensor], folder: Path, stem: str) -> Path:
    staged = staging_path(folder / f"{stem}{os.getpid()}")
    with explain_write_errors(folder):
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        try:
            safetensors.torch.save_file(tensors, staged)
            path = folder / f"{stem}{file_sha256(staged)[:32]}.safetensors"
            rename(staged, path)
        finally:
            staged.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        kept = sorted(folder.glob("[!.]*.safetensors"), key=os.path.getmtime)[-_KEPT_BASES:]
        for old in set(folder.iterdir()) - set(kept):
            if old.suffix == ".safetensors" or time.time() - old.stat().st_mtime > _STALE_SECONDS:
                old.unlink()
    return path
