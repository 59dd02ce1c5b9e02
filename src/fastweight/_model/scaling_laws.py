"""Published results for runs that are larger than any that the recipe was fitted on.

All are from transformers on web text. docs/training.md has the sources, and the ranges.
"""

import math

SMALLEST_WEIGHTS, FEWEST_TOKENS = 2e7, 1e8
"""From here on, the recipe takes these batches and rates in place of its own."""
_LARGEST_FITTED_WEIGHTS, _SMALLEST_IN_CHINCHILLA = 1.5e6, 7e7
_CHINCHILLA_TOKENS_PER_WEIGHT = 20.0


def tokens_per_weight(weights: float, fitted: float) -> float:
    """From the figure for small models to that of Hoffmann et al., by the logarithm of the size."""
    way = math.log(_SMALLEST_IN_CHINCHILLA / _LARGEST_FITTED_WEIGHTS)
    share = min(1.0, math.log(max(1.0, weights / _LARGEST_FITTED_WEIGHTS)) / way)
    return fitted + share * max(0.0, _CHINCHILLA_TOKENS_PER_WEIGHT - fitted)


def batch_tokens(tokens: float) -> float:
    """The Step Law of Li et al."""
    return 0.58 * tokens**0.571


def adamw_rate(weights: float, tokens: float) -> float:
    """The Step Law again, for AdamW on all parameters."""
    return 1.79 * weights**-0.713 * tokens**0.307


def muon_rates(d_model: int, tokens_per_step: int) -> tuple[float, float]:
    """nanochat's, for the hidden matrices and for the output head."""
    by_batch = math.sqrt(tokens_per_step / 2**19)
    return 0.02 * by_batch, 0.004 * math.sqrt(768 / d_model) * by_batch
