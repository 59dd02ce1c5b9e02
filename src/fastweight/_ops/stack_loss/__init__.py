"""The training loss of a whole stack of delta blocks, and its gradients, in one call.

Its plain form is the network's own `forward`.
"""

from fastweight._ops.stack_loss.cpu import RecallInputs, stack_loss

__all__ = ["RecallInputs", "stack_loss"]
