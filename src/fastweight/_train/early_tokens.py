"""Preparing a new run's text before torch is there, so that torch can load meanwhile."""

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fastweight._config import Settings
from fastweight._plan.preparation_limits import time_left, usual_cpu_work
from fastweight._plan.recipe import Recipe
from fastweight._plan.run_file import RunFile
from fastweight._progress import Progress
from fastweight._recall.corpus_index import ensure_index
from fastweight._storage.run_folder import RunFolder
from fastweight._train.run_tokens import given_tokenizer, open_corpus

# With any of these, it takes torch to choose the tokenizer or to refuse bad input in good time.
_SETTINGS_FOR_TORCH = {"base", "init_from", "memory_budget", "mixer", "tensorboard"}
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


def can_prepare_early(run: RunFolder, settings: Settings) -> bool:
    """Whether this is a new run of one process, and sure to be on the CPU."""
    may_have_gpu = sys.platform != "linux" or any(map(os.path.exists, _GPU_FILES))
    return (
        (settings.device == "cpu" or (settings.device in (None, "auto") and not may_have_gpu))
        and not settings.given().keys() & _SETTINGS_FOR_TORCH
        and int(os.environ.get("WORLD_SIZE", 1)) == 1
        and not os.path.exists(run.run_file)
    )


def prepare_early(
    run: RunFolder,
    paths: Sequence[str | Path],
    settings: Settings,
    progress: Progress,
    started: float,
    before_tokenizing: Callable[[], object],
) -> None:
    """Makes the tokens and the index as the trainer itself would. Hold the run's claim."""
    stored, recipe = RunFile.read(run), Recipe(settings, "cpu", None)
    tokenizer = given_tokenizer(settings)
    recipe.check()
    if settings.time is not None:
        work = usual_cpu_work(time_left(settings.time, started))
        recipe = dataclasses.replace(recipe, work=work)
    cache, _ = open_corpus(
        run, stored, paths, recipe, tokenizer, progress, before_tokenizing=before_tokenizing
    )
    if recipe.recall != "off":
        ensure_index(cache, progress)
