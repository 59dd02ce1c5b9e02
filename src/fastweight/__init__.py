"""Train a test-time-training language model on your own text.

The public API is what `__all__` lists here and in `fastweight.nn`, `.optim`, `.data`,
`.checkpoint` and `.testing`. Names that start with an underscore may change in any release.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fastweight._errors import FastweightError, InputError
from fastweight._moved import MovedModules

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
        return getattr(importlib.import_module(f"fastweight._api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
