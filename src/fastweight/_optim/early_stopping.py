"""Stop a run whose validation loss no longer improves."""

import math
from collections.abc import Mapping
from typing import Any

from fastweight._optim.checks import check_count, check_number, check_state


class EarlyStopping:
    """Stops after `patience` evaluations in a row that fail to improve.

    To improve is to beat `best`, the loss at the last improvement, by more than `min_improvement`,
    so small gains add up. A loss that is not finite never improves.
    """

    def __init__(self, patience: int, min_improvement: float = 0.0) -> None:
        check_count("patience", patience, at_least=1)
        check_number("min_improvement", min_improvement, at_least=0)
        self.patience = patience
        self.min_improvement = min_improvement
        self.best: float | None = None
        self.stale = 0

    def update(self, loss: float, may_stop: bool = True) -> bool:
        """Record an evaluation, and return whether to stop.

        Pass `may_stop=False` while a scheduled decay is still to come: a plateau at the full rate
        says little about where the decay will end, so it uses up no patience.
        """
        if math.isfinite(loss) and (self.best is None or self.best - loss > self.min_improvement):
            self.best, self.stale = float(loss), 0
        elif may_stop:
            self.stale += 1
        return may_stop and self.stale >= self.patience

    def state_dict(self) -> dict[str, Any]:
        """The best loss and the patience used, fit for JSON."""
        return {
            "format": "fastweight-early-stopping",
            "version": 1,
            "best": self.best,
            "stale": self.stale,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self.state_dict())
        if state["best"] is not None:
            check_number("The saved best loss", state["best"])
        check_count("The saved number of stale evaluations", state["stale"])
        self.best, self.stale = state["best"], state["stale"]
