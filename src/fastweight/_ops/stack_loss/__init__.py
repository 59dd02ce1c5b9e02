"""The training loss of a whole stack of delta blocks, and its gradients, in one call.

Its plain form is the network's own `forward`, with autograd.
"""

from fastweight._ops.stack_loss.cpu import RecallWeights, StackLoss

__all__ = ["RecallWeights", "StackLoss"]
