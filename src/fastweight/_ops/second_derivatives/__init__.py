"""Second derivatives for an operation whose kernels give only the first."""

from fastweight._ops.second_derivatives.portable import (
    differentiable_gradients,
    refuse_second_derivatives,
)

__all__ = ["differentiable_gradients", "refuse_second_derivatives"]
