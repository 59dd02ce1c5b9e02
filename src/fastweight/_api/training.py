"""`fastweight.train`."""

import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastweight._config import Settings
from fastweight._errors import InputError
from fastweight._files import expand_home
from fastweight._progress import SILENT, Progress
from fastweight._storage.model_folder import StoredModel
from fastweight._storage.model_paths import StrPath, is_axiom_file, open_model
from fastweight._storage.run_folder import RunFolder
from fastweight._train.launch import Request, launch
from fastweight._train.process_settings import STOP_SIGNALS
from fastweight._train.run_summary import TrainResult

__all__ = ["TrainResult", "train", "train_with"]


def train(
    corpus: StrPath | Sequence[StrPath] = (),
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    **settings: Any,
) -> TrainResult:
    """Train on files and folders, or go on with the run in `out`, as `fastweight train` does.

    The settings are the command's flags with underscores, such as `time="90s"` or `d_model=128`,
    and they beat those in the TOML file `config`. On SIGINT or SIGTERM the run is saved, and then
    the signal takes its usual course.
    """
    started = time.monotonic()
    if out is None:
        raise InputError("Name the run's folder, as in train('notes/', out='run').")
    result = train_with(corpus, out, Settings.parse(settings, config), SILENT, started)
    if result.stop_reason in ("SIGINT", "SIGTERM"):
        signal.raise_signal(STOP_SIGNALS[result.stop_reason])
    return result


def train_with(
    corpus: StrPath | Sequence[StrPath],
    out: StrPath,
    settings: Settings,
    progress: Progress,
    started: float,
) -> TrainResult:
    def open_base(path: str) -> StoredModel:
        return open_model(path, settings.tokenizer if is_axiom_file(Path(path)) else None)

    paths = [corpus] if isinstance(corpus, str | os.PathLike) else corpus
    names = [expand_home(path) for path in paths]
    run = RunFolder(Path(expand_home(out)))
    return launch(Request(names, run, settings, open_base, progress, started))
