"""Loss scaling, which lifts small float16 gradients above underflow, and the count of updates."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._optim.checks import check_count, check_number, check_state

COUNTERS = ("successful", "overflowed", "overflowed_in_a_row", "since_rescale")


# The rule is that of torch's GradScaler, but the class does not serve: its scale has no bounds and
# cannot be held still, it does not say whether it skipped, it checks nothing when disabled, and it
# waits for the device in step() and again in get_scale(). Here the verdict comes from the global
# gradient norm, which is computed anyway, so what is left is this bookkeeping on the host.
class LossScaler:
    """Multiplies the loss by `factor`: 1 in mode "none", `initial` in mode "static".

    In mode "dynamic" the factor starts at `initial`, is multiplied by `backoff` after an overflow
    and by `growth` after `interval` good updates in a row, and stays within `minimum` and
    `maximum`. In every mode, an update with a non-finite loss or gradient counts as overflowed.
    """

    def __init__(
        self,
        mode: str = "dynamic",
        initial: float = 2.0**15,
        growth: float = 2.0,
        backoff: float = 0.5,
        interval: int = 2000,
        minimum: float = 1.0,
        maximum: float = 2.0**24,
    ) -> None:
        if mode not in ("none", "static", "dynamic"):
            raise InputError(f"Unknown loss scaling {mode!r}. Use none, static or dynamic.")
        check_number("The loss scale's growth", growth, above=1)
        check_number("The loss scale's backoff", backoff, above=0, below=1)
        check_count("The loss scale's interval", interval, at_least=1)
        check_number("The minimum loss scale", minimum, above=0)
        check_number("The maximum loss scale", maximum, at_least=minimum)
        check_number("The initial loss scale", initial, above=0)
        if mode == "dynamic":
            check_number("The initial loss scale", initial, at_least=minimum, at_most=maximum)
        self.mode = mode
        self.factor = 1.0 if mode == "none" else float(initial)
        self.successful = 0
        self.overflowed = 0
        self.overflowed_in_a_row = 0
        self._since_rescale = 0
        self._growth, self._backoff, self._interval = growth, backoff, interval
        self._minimum, self._maximum = float(minimum), float(maximum)

    @property
    def attempted(self) -> int:
        return self.successful + self.overflowed

    @property
    def overflow_rate(self) -> float:
        return self.overflowed / max(1, self.attempted)

    @property
    def success_rate(self) -> float:
        return self.successful / max(1, self.attempted)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on."""
        return loss if self.factor == 1 else widened(loss) * self.factor

    def record(self, overflowed: bool) -> None:
        """Count one update and adjust the factor. `guarded_step` calls this."""
        if overflowed:
            self.overflowed += 1
            self.overflowed_in_a_row += 1
            self._rescale(self._backoff)
            return
        self.successful += 1
        self.overflowed_in_a_row = 0
        self._since_rescale += 1
        if self._since_rescale >= self._interval:
            self._rescale(self._growth)

    def _rescale(self, ratio: float) -> None:
        self._since_rescale = 0
        if self.mode == "dynamic":
            self.factor = min(self._maximum, max(self._minimum, self.factor * ratio))

    def state_dict(self) -> dict[str, Any]:
        """The factor and the counters, fit for JSON."""
        return {
            "format": "fastweight-loss-scaler",
            "version": 1,
            "mode": self.mode,
            "factor": self.factor,
            "successful": self.successful,
            "overflowed": self.overflowed,
            "overflowed_in_a_row": self.overflowed_in_a_row,
            "since_rescale": self._since_rescale,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self.state_dict())
        if state["mode"] != self.mode:
            raise InputError(
                f"The state is of loss scaling {state['mode']!r}, not {self.mode!r}. "
                "Resume with the mode that it was saved with."
            )
        check_number("The saved loss scale", state["factor"], above=0)
        for counter in COUNTERS:
            check_count(f"The saved loss scaler's {counter}", state[counter])
        self.factor = float(state["factor"])
        self.successful = state["successful"]
        self.overflowed = state["overflowed"]
        self.overflowed_in_a_row = state["overflowed_in_a_row"]
        self._since_rescale = state["since_rescale"]


def widened(loss: Tensor) -> Tensor:
    """`loss` in float32 at the least."""
    return loss.to(torch.promote_types(loss.dtype, torch.float32))
