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
    from fastweight._api.training import TrainResult, train
    from fastweight._inference.generation.memory import Memory
    from fastweight._inference.scoring.evaluation import Evaluation
    from fastweight._inference.scoring.lines import Line
    from fastweight._inference.suggesting.choice import Suggestion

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
    "Evaluation": "model",
    "Line": "model",
    "Memory": "model",
    "Model": "model",
    "Suggestion": "model",
    "load": "model",
    "TrainResult": "training",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastweight' has no attribute {name!r}")
    from fastweight._plan.threads import threads_within_quota

    with threads_within_quota():
        home = importlib.import_module(f"fastweight._api.{_HOMES[name]}")
    # All of them, since a method returns objects of classes that the program never names.
    publish(__name__, [getattr(home, each) for each in _HOMES if _HOMES[each] == _HOMES[name]])
    return getattr(home, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
