"""What every form of Axiom's update rule is given, besides the tokens."""

from typing import NamedTuple

from torch import Tensor

# The engine fixes these, whatever a model's `norm_eps`. csrc/axiom repeats them.
KEY_EPS = 1e-6
ERROR_EPS = 1e-5
STATE_LIMIT = 10.0


class Inner(NamedTuple):
    """One layer's inner learner."""

    gain: Tensor
    """γ [d], shared by both layer norms."""
    bias: Tensor
    """b [d], added to the prediction."""
    sharpness: Tensor
    """α [], how steeply the rate rises with the size of the error."""
    threshold: Tensor
    """β [], the size of error that halves the rate."""
    eps: float
    stabilize: bool
    cut_gradient: bool
    """Treat the state that each token inherits as a constant, as Axiom's own trainer does."""
