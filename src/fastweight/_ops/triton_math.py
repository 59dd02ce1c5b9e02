"""What several Triton kernels share."""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The operands are rounded to TYPE, and the sums are float32."""
    # For float32, three passes through the tensor cores keep nearly all the precision.
    return tl.dot(a.to(TYPE), b.to(TYPE), input_precision="tf32x3")
