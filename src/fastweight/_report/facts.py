"""All that a report says about one run."""

import dataclasses
from typing import Any

import numpy as np

from fastweight._plan.plan import Plan
from fastweight._report.history import History, Values


@dataclasses.dataclass
class RunFacts:
    name: str
    plan: Plan | None
    reading: dict[str, Any]
    """The settings with which the corpus was read."""
    history: History
    bytes_per_token: float = np.nan
    """Of the training text."""
    validation_text: tuple[str, int] | None = None
    """Equal for runs whose validation losses can be compared."""
    by_position: tuple[Values, Values] = (np.empty(0), np.empty(0))
    samples: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """Prompts and their continuations."""
    notices: list[str] = dataclasses.field(default_factory=list)
    """What had to be left out, and why."""
