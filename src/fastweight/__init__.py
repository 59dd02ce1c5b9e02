"""Train a test-time-training language model on your own text.

The public API is what `__all__` lists here and in `fastweight.nn`, `.optim`, `.data`,
`.checkpoint` and `.testing`. Names that start with an underscore may change in any release.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fastweight._errors import FastweightError, InputError
from fastweight._moved import MovedModules, publish

if TYPE_CHECKING:
    from fastweight._api.model import Model, load
    from fastweight._api.training import train
    from fastweight._inference.generation.memory import Memory
    from fastweight._inference.scoring.evaluation import Evaluation
    from fastweight._inference.scoring.lines import Line
    from fastweight._inference.suggesting.choice import Suggestion
    from fastweight._train.run_summary import TrainResult

__all__ = [
    "Evaluation",
    "FastweightError",
    "InputError",
    "Line",
    "Memory",
    "Model",
    "Suggestion",
    "TrainResult",
    "load",
    "train",
]

publish(__name__, [FastweightError, InputError])
sys.meta_path.append(MovedModules())

# Imported on first use, because torch takes seconds to load and `--help` needs none of it.
_HOMES = {
    "model": ("Evaluation", "Line", "Memory", "Model", "Suggestion", "load"),
    "training": ("TrainResult", "train"),
}


def __getattr__(name: str) -> Any:
    if (module := next((each for each in _HOMES if name in _HOMES[each]), None)) is None:
        raise AttributeError(f"module 'fastweight' has no attribute {name!r}")
    from fastweight._plan.threads import threads_within_quota

    with threads_within_quota():
        home = importlib.import_module(f"fastweight._api.{module}")
    # All of them, since a method returns objects of classes that the program never names.
    publish(__name__, [getattr(home, each) for each in _HOMES[module]])
    return getattr(home, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
