"""How far apart two computations of the same figure may be, and why.

Float32 rounds to one part in 10⁷. The order of a sum changes that rounding, and the order depends
on the instruction set, the batch and the number of processes. The errors quoted in the tests are
the largest seen with the generic, AVX2 and AVX-512 kernels and with none.

A comparison that gives no tolerance spans only a few roundings, which the defaults of pytest and
torch allow. No tolerance can cover training that amplifies rounding: keep such a run short or its
rate low, or check each step at the same weights, as `float64_steps` does.
"""

MEAN_LOSS_ROUNDING = 1e-5
"""Absolute, for a mean loss. Float32 values near 5 are 5e-7 apart, and errors reach 2e-6."""

TOKEN_ROUNDING = 1e-4
"""Absolute, for one token's logit or loss. No mean evens out its error, which reaches 3e-6."""

SUM_ROUNDING = 1e-5
"""Relative, for a sum of losses or a figure in proportion to one. Errors stay below 1e-6."""

ENGINE_ROUNDING = 2e-4
"""Absolute, for a loss from the Axiom engine. It prints four decimals, which alone costs 5e-5."""
