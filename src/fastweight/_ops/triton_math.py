"""What several Triton kernels share."""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The operands are rounded to TYPE, and the sums are float32."""
    # For float32, three passes through the tensor cores keep nearly all the precision.
    return tl.dot(a.to(TYPE), b.to(TYPE), input_precision="tf32x3")


@triton.jit
def inverse_rms(x: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    """Of each row, whose first SIZE values count. Any others must be zero."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON)
