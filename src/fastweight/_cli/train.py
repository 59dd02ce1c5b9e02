"""`fastweight train`, and `prepare`, which is its first half."""

import dataclasses
import gc
import signal
import textwrap
from typing import Any

from fastweight._cli.flags import Config, Corpus, Out, with_settings
from fastweight._cli.terminal import (
    JsonFlag,
    even_without_a_terminal,
    is_rank_zero,
    say,
    show_json,
    terminal_progress,
)
from fastweight._config import Settings
from fastweight._startup import command_started
from fastweight._text.wording import counted, for_the_shell
from fastweight._train.run_summary import DivergedError, TrainResult

_SAMPLE_TOKENS = 100
_FINISHED = ("steps", "epochs", "time", "patience", "overfit")


@with_settings()
def train(
    *corpus: Corpus, out: Out, config: Config = None, json: JsonFlag = False, **settings: Any
) -> int:
    """Prepare, train and resume: the same command does all three."""
    from fastweight._train.launch import launch
    from fastweight._train.resolve import Request

    parsed = Settings.parse(settings, config)
    try:
        result = launch(Request.of(corpus, out, parsed, terminal_progress(), command_started()))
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


def _show_as_json(result: TrainResult) -> None:
    with even_without_a_terminal():
        show_json(dataclasses.asdict(result) | {"run": str(result.run)})


def _summarise(result: TrainResult) -> None:
    run, is_finished = for_the_shell(result.run), result.stop_reason in _FINISHED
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


def _can_sample(result: TrainResult) -> bool:
    from fastweight._model.architectures import recipe_type
    from fastweight._plan.run_file import RunFile
    from fastweight._storage.run_folder import RunFolder

    if result.stop_reason.startswith("SIG"):  # The process may have only seconds left.
        return False
    plan = RunFile.read(RunFolder(result.run)).plan
    # A sharded model may not fit one process.
    return plan is not None and plan.shards == 1 and recipe_type(plan.architecture).shows_a_sample


def _sample(result: TrainResult) -> str:
    from fastweight._api.model import load

    gc.collect()  # The trainer is in reference cycles, and would hold a second network and index.
    model = load(result.run, device="cpu")
    # Starting on a new line gives typical text, where a document's start would give a header.
    return model.generate("\n", max_tokens=_SAMPLE_TOKENS, seed=0).strip("\n")


@with_settings(["Data"], also=["arch", "recall"])
def prepare(
    *corpus: Corpus, out: Out, config: Config = None, json: JsonFlag = False, **settings: Any
) -> None:
    """Only train the tokenizer, fill the token cache and index it for recall."""
    from fastweight._train.launch import prepare_only
    from fastweight._train.resolve import Request

    parsed = Settings.parse(settings, config)
    cache = prepare_only(Request.of(corpus, out, parsed, terminal_progress(), command_started()))
    if cache.skipped:  # A cache that is up to date is not read, so nothing else would say so.
        say(f"Skipped {counted(len(cache.skipped), 'item')}; --json lists what and why.")
    flags = ["--out", str(out), *(["--config", str(config)] if config else [])]
    say(
        f"Prepared {counted(cache.documents, 'document')}: {cache.bytes:,} bytes as "
        f"{cache.tokens:,} tokens, from a vocabulary of {cache.tokenizer.vocab_size:,}.\n"
        f"Next: fastweight train {for_the_shell(*flags)}"
    )
    if json:
        show_json(
            {
                "documents": cache.documents,
                "bytes": cache.bytes,
                "tokens": cache.tokens,
                "validation_tokens": len(cache.val),
                "validation_overlap": cache.val_overlap,
                "vocab_size": cache.tokenizer.vocab_size,
                "skipped": [dataclasses.asdict(each) for each in cache.skipped],
                "fingerprint": cache.fingerprint,
            }
        )
