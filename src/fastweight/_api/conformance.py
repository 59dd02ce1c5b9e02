"""The conformance test for mixers."""

import tempfile
from pathlib import Path
from typing import Any

from fastweight._api.training import train
from fastweight._config import Settings
from fastweight._errors import InputError
from fastweight._model.architectures import architecture_of
from fastweight._model.building import build_network, weights_digest
from fastweight._model.mixers.laws import check_laws
from fastweight._model.mixers.registry import find_mixer
from fastweight._model.mixers.user_kind import MixerInterfaceError
from fastweight._model.shape import TTTShape
from fastweight._storage.run_folder import RunFolder
from fastweight._train.training_state import latest_checkpoint

_STEPS, _PAUSE = 6, 3


def check_mixer(
    name: str, *, d_model: int = 64, heads: int | None = None, tolerance: float = 1e-4
) -> None:
    """Check a registered mixer on the CPU, and raise an AssertionError that names any fault.

    It must be causal, forget everything at a reset, keep the rows of a batch apart, give the same
    output however a sequence is split, decode as `forward` computes, and resume exactly.

    Args:
        tolerance: The largest difference allowed, as a share of the largest output. Summing in
            another order moves float32 by about 1e-6, and a real fault by far more.
    """
    settings: dict[str, Any] = {"mixer": name, "d_model": d_model, "heads": heads}
    if "," in (Settings.parse(settings).mixer or ","):
        raise InputError(f"Give the name of one mixer to check, not {name!r}.")
    shape = TTTShape(
        vocab_size=50, layers=2, start_token=0, attention_window=24, recall="off", **settings
    )
    architecture_of(shape).check(vars(shape))
    try:
        find_mixer(name).try_out(shape)
    except MixerInterfaceError as fault:
        raise AssertionError(str(fault)) from None
    check_laws(name, shape, build_network(shape), tolerance)
    with tempfile.TemporaryDirectory() as folder:
        _check_resume(Path(folder), settings)


def _check_resume(folder: Path, settings: dict[str, Any]) -> None:
    corpus = folder / "squares.txt"
    corpus.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(300)))
    settings |= {"layers": 2, "vocab_size": 260, "window": 24, "batch_size": 4, "dropout": 0.1}
    settings |= {"steps": _STEPS, "device": "cpu", "precision": "fp32"}
    train(corpus, folder / "whole", **settings)
    train(corpus, folder / "resumed", stop_after=_PAUSE, **settings)
    train(out=folder / "resumed")
    if _final_weights(folder / "whole") != _final_weights(folder / "resumed"):
        raise AssertionError(
            f"The mixer {settings['mixer']!r} fails the check of exact resume: a run that paused "
            f"at step {_PAUSE} ended with other weights than one that did not. Keep all that "
            "changes in parameters or buffers, and take random numbers only from torch."
        )


def _final_weights(run: Path) -> str:
    checkpoint = latest_checkpoint(RunFolder(run))
    assert checkpoint is not None
    return weights_digest(checkpoint.tensors("model"))
