"""The inner loop of TTT-Linear and TTT-MLP: gradient descent on mini-batches of tokens."""

from collections.abc import Callable
from typing import Any

from fastweight._ops.forms import Forms
from fastweight._ops.ttt_rule import cpu, portable, reference
from fastweight._ops.ttt_rule.portable import HIDDEN_RATIO, NORM_EPSILON, Results

__all__ = ["HIDDEN_RATIO", "NORM_EPSILON", "ttt_rule"]

_FORMS = Forms[Callable[..., Results]](
    portable.ttt_rule, cpu.ttt_rule, reference=reference.ttt_rule
)


def ttt_rule(*arguments: Any, backend: str = "auto") -> Results:
    """The arguments are those of `portable.dual_form`, and all their floats have one type."""
    q = arguments[0]
    return _FORMS.pick(q, q, backend=backend)(*arguments)
