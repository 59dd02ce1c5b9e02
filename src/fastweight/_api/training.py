"""`fastweight.train`."""

import os
import signal
import time
from collections.abc import Iterable, Sequence
from typing import Any

from fastweight._config import Settings
from fastweight._errors import InputError
from fastweight._plan.threads import yielding_when_contended
from fastweight._progress import SILENT
from fastweight._storage.model_paths import StrPath
from fastweight._train.launch import launch
from fastweight._train.metrics import Callback
from fastweight._train.process_settings import STOP_SIGNALS, leaving_the_process_as_found
from fastweight._train.resolve import Request
from fastweight._train.run_summary import TrainResult


def train(
    corpus: StrPath | Sequence[StrPath] = (),
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    callbacks: Iterable[Callback] | None = None,
    **settings: Any,
) -> TrainResult:
    """Train on files and folders, or go on with the run in `out`, as `fastweight train` does.

    The settings are the command's flags with underscores, such as `time="90s"` or `d_model=128`,
    and they beat those in the TOML file `config`. On SIGINT, SIGTERM or SIGHUP the run is
    saved, and then the signal takes its usual course. A run that diverges raises FastweightError.

    Each of `callbacks` is called on rank 0 with every line of metrics.jsonl, as a dict. Steps that
    are taken again after a kill come again.
    """
    started = time.monotonic()
    if out is None:
        raise InputError("Name the run's folder, as in train('notes/', out='run').")
    parsed = Settings.parse(settings, config)
    paths = [corpus] if isinstance(corpus, str | os.PathLike) else corpus
    request = Request.of(paths, out, parsed, SILENT, started, _listed(callbacks))
    with yielding_when_contended(), leaving_the_process_as_found():
        result = launch(request)
    if result.stop_reason in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal.raise_signal(STOP_SIGNALS[result.stop_reason])
    return result


def _listed(callbacks: Iterable[Callback] | None) -> list[Callback]:
    if callbacks is None:
        return []
    if isinstance(callbacks, Iterable) and all(map(callable, listed := list(callbacks))):
        return listed
    raise InputError(
        f"callbacks cannot be {callbacks!r}. Give a list of functions, such as [print]."
    )
