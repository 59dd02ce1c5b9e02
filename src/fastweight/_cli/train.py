"""`fastweight train`."""

import contextlib
import dataclasses
import shlex
import signal
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastweight._cli.flags import Config, Corpus, Out, with_settings
from fastweight._cli.startup import command_started, loading_torch, quick_imports
from fastweight._cli.terminal import (
    JsonFlag,
    even_without_a_terminal,
    is_rank_zero,
    say,
    show_json,
    terminal_progress,
)
from fastweight._config import Settings
from fastweight._files import expand_home
from fastweight._progress import Progress

if TYPE_CHECKING:
    from fastweight._train.run_summary import TrainResult

_SAMPLE_TOKENS = 100
_FINISHED = ("steps", "epochs", "time", "patience", "overfit")


@with_settings()
def train(
    *corpus: Corpus, out: Out, config: Config = None, json: JsonFlag = False, **settings: Any
) -> int:
    """Prepare, train and resume: the same command does all three."""
    parsed = Settings.parse(settings, config)
    progress, started = terminal_progress(), command_started()
    with _prepared_while_torch_loads(corpus, out, parsed, progress) as is_prepared:
        with quick_imports():
            from fastweight._api.training import train_with
            from fastweight._train.conclusion import DivergedError

        try:
            result = train_with(corpus, out, parsed, progress, started, is_prepared=is_prepared)
        except DivergedError as error:
            if json and is_rank_zero():
                _show_as_json(error.result)
            raise
    if is_rank_zero():
        _summarise(result)
        if json:
            _show_as_json(result)
    is_signal = result.stop_reason.startswith("SIG")
    return 128 + signal.Signals[result.stop_reason] if is_signal else 0


@contextlib.contextmanager
def _prepared_while_torch_loads(
    corpus: Sequence[Corpus], out: Out, settings: Settings, progress: Progress
) -> Iterator[bool]:
    """Gives True and holds the run's claim, or gives False if the trainer has to do both."""
    from fastweight._plan.preparation_limits import warning_if_late
    from fastweight._plan.run_file import claim
    from fastweight._storage.run_folder import RunFolder
    from fastweight._train.early_tokens import can_prepare_early, prepare_early

    run, started = RunFolder(Path(expand_home(out))), command_started()
    if not (corpus and can_prepare_early(run, settings)):
        yield False
        return
    with claim(run):
        # Not before the text is read: readers import libraries, and two importers can deadlock.
        with warning_if_late(settings.time, started), loading_torch() as start_loading:
            paths = [expand_home(path) for path in corpus]
            prepare_early(run, paths, settings, progress, started, start_loading)
        yield True


def _show_as_json(result: "TrainResult") -> None:
    with even_without_a_terminal():
        show_json(dataclasses.asdict(result) | {"run": str(result.run)})


def _summarise(result: "TrainResult") -> None:
    run, is_finished = shlex.quote(str(result.run)), result.stop_reason in _FINISHED
    say(
        f"\n{'Finished' if is_finished else 'Paused'} at step {result.step:,} "
        f"({result.stop_reason}), at {result.tokens_per_second:,.0f} tokens/s."
    )
    if result.best_loss is not None:
        say(
            f"Best validation loss: {result.best_loss:.4f} nats per token, at step "
            f"{result.best_step:,}. That model is in {result.run / 'best'}."
        )
        if _can_sample(result):
            say(f"\nSample:\n{textwrap.indent(_sample(result), '  | ', lambda line: True)}")
    if is_finished:
        say(f'\nNext: fastweight generate {run} --prompt "..."')
    else:
        say(f"\nTo go on: fastweight train --out {run}")


def _can_sample(result: "TrainResult") -> bool:
    from fastweight._plan.run_file import RunFile
    from fastweight._storage.run_folder import RunFolder

    # A process that was told to stop may have only seconds left, and a base would take several.
    if result.stop_reason.startswith("SIG") or result.base is not None:
        return False
    plan = RunFile.read(RunFolder(result.run)).plan
    return plan is not None and plan.shards == 1  # A sharded model may not fit one process.


def _sample(result: "TrainResult") -> str:
    from fastweight._api.model import load

    model = load(result.run, device="cpu")
    # Starting on a new line gives typical text, where a document's start would give a header.
    return model.generate("\n", max_tokens=_SAMPLE_TOKENS, seed=0).strip("\n")
